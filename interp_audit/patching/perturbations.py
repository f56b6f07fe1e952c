"""Whitespace perturbations. They depend only on text and seed, so all models get the same pairs."""

import random
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import regex

from interp_audit.data.sources import Pair
from interp_audit.errors import InputError
from interp_audit.validation import validate_choice

_BETWEEN_WORDS = regex.compile(r"(?<=[\p{L}\p{M}\p{N}]) (?=[\p{L}\p{N}])")
_INSIDE_WORD = regex.compile(r"(?<=[\p{L}\p{M}])(?=\p{L})")  # never before a combining mark


class Perturbation(NamedTuple):
    """Replaces one match of `pattern` by `replacement`."""

    pattern: regex.Pattern[str]
    replacement: str


OPERATORS = {
    "merge": Perturbation(_BETWEEN_WORDS, ""),
    "split": Perturbation(_INSIDE_WORD, " "),
    "double": Perturbation(_BETWEEN_WORDS, "  "),
    "newline": Perturbation(_BETWEEN_WORDS, "\n"),
    "tab": Perturbation(_BETWEEN_WORDS, "\t"),
    "nbsp": Perturbation(_BETWEEN_WORDS, "\u00a0"),
}


def parse_operators(operator: str | Sequence[str]) -> list[str]:
    """Return the distinct names in `operator`: one name, a list, comma-separated, or "all"."""
    joined = operator if isinstance(operator, str) else ",".join(operator)
    names = [validate_choice("operator", name, [*OPERATORS, "all"]) for name in joined.split(",")]
    return list(OPERATORS if "all" in names else dict.fromkeys(names))


def perturb(sentence: str, operator: str, seed: int) -> str | None:
    """Apply `operator` at one random position of `sentence`, or return None if it has none.

    For one `seed`, all operators that replace a space select the same space.
    """
    pattern, replacement = OPERATORS[operator]
    spans = [match.span() for match in pattern.finditer(sentence)]
    if not spans:
        return None
    # `random()` is the only method whose output is guaranteed stable across Python versions.
    start, end = spans[int(random.Random(f"{seed}:{sentence}").random() * len(spans))]
    return sentence[:start] + replacement + sentence[end:]


def draw_pairs(sentences: Sequence[str], operators: Sequence[str], n: int, seed: int) -> list[Pair]:
    """Sample up to `n` of the `sentences` that all `operators` apply to, and apply each.

    The sample for a larger `n` extends that for a smaller one.
    """
    rng = random.Random(seed)
    usable_sentences = (
        sentence
        for sentence in sorted(sentences, key=lambda _: rng.random())
        if all(OPERATORS[operator].pattern.search(sentence) for operator in operators)
    )
    sample = list(islice(usable_sentences, n))
    if not sample:
        raise InputError(
            f"No text can be perturbed by {', '.join(operators)}. A text needs two words separated "
            "by a space, or for split two consecutive letters. Use another `operator`, or `pairs`."
        )
    return [
        Pair(sentence, modified, operator)
        for operator in operators
        for sentence in sample
        if (modified := perturb(sentence, operator, seed))
    ]
