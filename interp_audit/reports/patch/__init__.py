"""The result, summary and figures of `patch`."""
