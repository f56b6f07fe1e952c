"""Sparse log-gate controllers: serialization, training, composition and evaluation."""
