"""Merge methods that combine weights without running a model."""
