"""The built-in model directories. This package contains data only."""
