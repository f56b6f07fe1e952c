"""Format values and names for messages and tables."""

import re
from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural, such as "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_excerpt(text: str, length: int = 60) -> str:
    """Return the first `length` characters of `text` in quotes, to identify it in a message."""
    return repr(text if len(text) <= length else text[:length] + "…")


def format_estimate(
    value: float | None, bounds: tuple[float, float] | None = None, digits: int = 3
) -> str:
    """Return `value` with its interval, such as "0.412 [0.350, 0.470]", or a dash for None."""
    if value is None:
        return "–"
    text = f"{value:z.{digits}f}"
    return f"{text} [{bounds[0]:z.{digits}f}, {bounds[1]:z.{digits}f}]" if bounds else text


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or else the name of its class."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def escape_nonprintable(text: str) -> str:
    """Escape control characters and unusual spaces, which a terminal would interpret or hide."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escape_markdown(text: str) -> str:
    """Escape the characters that would start a tag, a link, a formula or a table cell."""
    return re.sub(r"([\\`*_\[\]<>|&$~]|^[#+-])", r"\\\1", escape_nonprintable(text))


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Append its position, counted from 1, to each name that occurs more than once."""
    return [
        f"{name} ({position})" if names.count(name) > 1 else name
        for position, name in enumerate(names, 1)
    ]
