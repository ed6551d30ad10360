"""Measurement of stage times, throughput and valve jitter."""
