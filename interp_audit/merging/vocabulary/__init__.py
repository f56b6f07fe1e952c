"""Merge parents whose tokenizers differ."""

# A score is marked as unreliable if at least this fraction of its tokens is unknown.
MAX_UNKNOWN_RATE = 0.02
