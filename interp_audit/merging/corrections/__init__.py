"""Gradient-free corrections of a merge, fitted on activations."""
