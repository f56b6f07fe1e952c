"""The result, summary and figures of `robustness`."""
