"""The result, summary and figures of `audit`."""
