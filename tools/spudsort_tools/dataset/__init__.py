"""Read, validate and split data sets of labelled photos."""
