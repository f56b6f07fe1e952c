"""Evaluate a composition on each task, and diagnose why it loses gain."""
