"""Synthetic training scenes and crops, and augmentation."""
