"""Pins, the encoder and the board's sensors."""
