"""Speed up a trained detector by removing its least important channels."""
