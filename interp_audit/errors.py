"""Errors for input that the user can correct."""


class InputError(ValueError):
    """Names the cause and a remedy. The command prints only the message, and exits with status 2.

    A message refers to a parameter in backticks, as `max_log_gate` or `dtype="float32"`. The
    command prints those as flags: --max-log-gate, --dtype float32.
    """
