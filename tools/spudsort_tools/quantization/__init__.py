"""Pipelines from float weights to an int8 model directory."""
