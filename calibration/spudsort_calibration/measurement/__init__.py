"""Calibration algorithms, with no user interaction."""
