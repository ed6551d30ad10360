"""Image processing around the networks: regions, crops, sizes and image quality."""
