"""Training and cross-validation of a taught head from example tubers."""
