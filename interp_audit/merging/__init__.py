"""Aligning and merging models."""
