"""Recipes, and the fusion of scores into a verdict."""
