"""The commissioning tool, which takes a new installation to a working site.yaml."""

from pathlib import Path

SERVICE_SITE_PATH = Path("/etc/spudsort/site.yaml")
