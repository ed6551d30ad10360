"""Training samples: frames that the sorter stores for labelling, and their export as a data set."""
