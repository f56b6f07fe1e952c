"""Scoring, evaluation, decoding and sampling, on top of the engine."""
