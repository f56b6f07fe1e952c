"""Validate and parse the arguments of the public functions. `name` is the parameter's name."""

import math
from collections.abc import Collection, Iterable, Sequence, Sized
from numbers import Integral, Real
from typing import Any

from interp_audit.errors import InputError

Numbers = str | float | Iterable[float]  # a list, or comma-separated text such as "1,0.5"


def validate_choice(name: str, value: str, options: Collection[str]) -> str:
    """Return `value` in lower case, if that is one of `options`."""
    choice = str(value).strip().lower()
    if choice not in options:
        raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(options)}.")
    return choice


def validate_integer(name: str, value: int, minimum: int) -> int:
    """Return `value`, if it is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or value < minimum:
        raise InputError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def validate_range(
    name: str, value: float, low: float, high: float, exclude_low: bool = False
) -> float:
    """Return `value`, if it is in [low, high], or with `exclude_low` in (low, high]."""
    if not isinstance(value, Real) or not low <= value <= high or (exclude_low and value == low):
        lower_bound = f"above {low:g}" if exclude_low else f"at least {low:g}"
        raise InputError(f"`{name}` must be {lower_bound} and at most {high:g}, got {value!r}.")
    return float(value)


def parse_floats(name: str, value: Numbers) -> list[float]:
    """Convert one number, several, or comma-separated text to a list of floats."""
    entries = value.replace("−", "-").split(",") if isinstance(value, str) else value
    try:
        return [float(entry) for entry in (entries if isinstance(entries, Iterable) else [entries])]
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be comma-separated numbers, got {value!r}.") from error


def parse_weights(weights: Numbers | None, count: int, noun: str) -> list[float]:
    """Return `count` finite weights, one per `noun`. None gives all 1."""
    values = [1.0] * count if weights is None else parse_floats("weights", weights)
    if len(values) != count or not all(map(math.isfinite, values)):
        example = "1," * (count - 1) + "0.5"
        raise InputError(
            f"`weights` needs one finite number per {noun} ({count} in all, as in {example}), "
            f"got {values}."
        )
    return values


def to_list(value: Any) -> list[Any]:
    """Return the items of `value`. A string, a result or a PyTorch module is one item."""
    is_single = (
        isinstance(value, str) or hasattr(value, "model_dump") or hasattr(value, "state_dict")
    )
    return list(value) if isinstance(value, Iterable) and not is_single else [value]


def validate_one_per_model(name: str, values: Sized, model_count: int) -> None:
    """Raise unless `values` is empty, has one value, or has `model_count` values."""
    if len(values) > 1 and len(values) != model_count:
        raise InputError(
            f"`{name}` has {len(values)} values for {model_count} models. Give one value, or one "
            "per model in order."
        )


def broadcast_to_models[T](name: str, values: Sequence[T], model_count: int) -> list[T]:
    """Return one of `values` per model, repeating a single value. No values give an empty list."""
    validate_one_per_model(name, values, model_count)
    return list(values) * model_count if len(values) == 1 else list(values)
