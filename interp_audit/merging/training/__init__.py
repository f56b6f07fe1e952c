"""Gradient-based training of merges."""
