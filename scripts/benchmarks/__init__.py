"""The cases that scripts/benchmark.py times, their inputs, and the peer tools' implementations."""
