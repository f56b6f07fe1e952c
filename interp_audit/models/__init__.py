"""Checkpoints and tokenizers: resolution, loading, lazy tensor access and export."""
