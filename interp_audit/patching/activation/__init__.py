"""Activation patching: the sweep, recovery and hand-off depth."""
