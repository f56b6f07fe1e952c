"""Split token sequences into a training set and a validation set that have no row in common."""

import random
from collections.abc import Collection, Hashable, Iterable, Sequence

from interp_audit.errors import InputError
from interp_audit.inference.sequences import TokenSequence

_MIN_SEQUENCE_COUNT = 8  # a sample gets this many, even if they exceed its token budget
_MIN_PROMPT_COUNT = 8  # with fewer distinct prompts, rows are not grouped by prompt


def count_tokens(sequences: Iterable[TokenSequence]) -> int:
    return sum(len(sequence.ids) for sequence in sequences)


def count_rows(sequences: Iterable[TokenSequence]) -> int:
    """Return the number of distinct rows that `sequences` come from."""
    return len({sequence.row_index for sequence in sequences})


def collect_text_hashes(sequences: Iterable[TokenSequence]) -> set[int]:
    return {sequence.text_hash for sequence in sequences}


def exclude_texts(
    sequences: Sequence[TokenSequence], text_hashes: Collection[int]
) -> list[TokenSequence]:
    """Return the `sequences` whose `text_hash` is not in `text_hashes`."""
    return [sequence for sequence in sequences if sequence.text_hash not in text_hashes]


def sample_sequences(
    sequences: Sequence[TokenSequence], token_budget: int, seed: int
) -> list[TokenSequence]:
    """Draw random `sequences` until they reach `token_budget`, and return them in input order."""
    selected_indices: list[int] = []
    token_count = 0
    for index in random.Random(seed).sample(range(len(sequences)), len(sequences)):
        if token_count >= token_budget and len(selected_indices) >= _MIN_SEQUENCE_COUNT:
            break
        selected_indices.append(index)
        token_count += len(sequences[index].ids)
    return [sequences[index] for index in sorted(selected_indices)]


def split_train_validation(
    sequences: Sequence[TokenSequence], validation_fraction: float, token_budget: int, seed: int
) -> tuple[list[TokenSequence], list[TokenSequence]]:
    """Return a training set and a random validation set of up to about `token_budget` tokens.

    The validation set gets at most `validation_fraction` of the groups of `_get_group_keys`.
    """
    group_keys = _get_group_keys(sequences)
    groups: dict[Hashable, list[TokenSequence]] = {}
    for key, sequence in zip(group_keys, sequences, strict=True):
        groups.setdefault(key, []).append(sequence)
    if len(groups) < 2:
        raise InputError(
            "Splitting off a validation set needs at least 2 distinct rows. Give more rows, or "
            "pass `validation`."
        )
    max_group_count = max(1, round(validation_fraction * len(groups)))
    validation: list[TokenSequence] = []
    token_count = 0
    for key in random.Random(seed).sample(list(groups), max_group_count):
        if token_count >= token_budget and len(validation) >= _MIN_SEQUENCE_COUNT:
            break
        group = groups.pop(key)
        validation += group
        token_count += count_tokens(group)
    train = [sequence for key, sequence in zip(group_keys, sequences, strict=True) if key in groups]
    return train, sample_sequences(validation, token_budget, seed)


def _get_group_keys(sequences: Sequence[TokenSequence]) -> Sequence[Hashable]:
    """Return one key per sequence. Sequences with equal keys go to the same side of a split.

    The key is the prompt if there are enough distinct prompts, or else the text of the row. Only
    if there is a single text are its windows separated.
    """
    prompt_keys = [
        sequence.ids[: sequence.target_start] if sequence.target_start > 1 else sequence.text_hash
        for sequence in sequences
    ]
    if len(set(prompt_keys)) >= _MIN_PROMPT_COUNT:
        return prompt_keys
    text_hashes = [sequence.text_hash for sequence in sequences]
    if len(set(text_hashes)) > 1:
        return text_hashes
    return [sequence.ids for sequence in sequences]
