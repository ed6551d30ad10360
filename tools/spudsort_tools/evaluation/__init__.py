"""Accuracy metrics and reports for detectors and inspectors."""
