"""The schema of site.yaml, its YAML loader and pin validation."""
