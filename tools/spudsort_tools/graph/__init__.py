"""A graph representation of a network, and the passes that quantize and export it."""
