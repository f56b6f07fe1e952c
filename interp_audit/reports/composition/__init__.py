"""The result, summary and figures of `compose` and `inspect`."""
