"""Parse the `layers` argument of `fit`."""

import re
from collections.abc import Iterable

from interp_audit.errors import InputError

Layers = str | int | Iterable[int] | None

_RANGE_PATTERN = re.compile(r"\s*(-?\d{1,9})\s*(?:-\s*(-?\d{1,9})\s*)?")


def parse_layers(layers: Layers, layer_count: int) -> list[int]:
    """Return the sorted layer indices that `layers`, such as "0-2,5", selects. None selects all.

    A range includes both ends, and a negative index counts from the last layer.
    """
    if layers is None or str(layers).strip().lower() == "all":
        return list(range(layer_count))
    if isinstance(layers, Iterable) and not isinstance(layers, str):
        text = ",".join(map(str, layers))
    else:
        text = str(layers)
    ranges = [_parse_layer_range(entry, layer_count) for entry in text.split(",")]
    if not all(ranges):
        raise InputError(
            f"`layers` must be indices or ranges from 0 to {layer_count - 1}, as in 0-2,5, got "
            f"{text!r}."
        )
    return sorted({layer for layer_range in ranges for layer in layer_range})


def _parse_layer_range(text: str, layer_count: int) -> range:
    """Return the layers of one entry, such as "3" or "0-2". An invalid entry gives no layers."""
    match = _RANGE_PATTERN.fullmatch(text)
    if match is None:
        return range(0)
    first, last = int(match[1]), int(match[2] or match[1])
    if not all(-layer_count <= index < layer_count for index in (first, last)):
        return range(0)
    return range(first % layer_count, last % layer_count + 1)
