"""Conversion between pixels and belt millimetres: x runs downstream, y across the belt, z up."""
