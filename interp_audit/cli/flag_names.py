"""Rewrite the Python parameters in a message as command-line flags."""

import re
from collections.abc import Container

_PARAMETER = re.compile(r"`(\w+)(?:=([^`]+))?`")


def format_as_flags(message: str, option_names: Container[str]) -> str:
    """Replace `name`, `name="value"` and `name=True` by flags, for each name in `option_names`."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in option_names:
            return match[0]
        flag = name.replace("_", "-")
        if value == "False":
            return f"--no-{flag}"
        return f"--{flag}" if value in (None, "True") else f"--{flag} {value.strip('"')}"

    return _PARAMETER.sub(format_flag, message)
