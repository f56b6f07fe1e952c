"""Normalize split names, and select one split where a source contains several."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice

from interp_audit.data.row_types import Completion, Document
from interp_audit.errors import InputError

SPLITS = ("test", "validation", "train")  # in order of preference for scoring
_MBPP_TASK_IDS = {
    "prompt": range(1, 11),
    "test": range(11, 511),
    "validation": range(511, 601),
    "train": range(601, 975),
}


class MissingSplitError(InputError):
    """The source has splits, but none that can serve as the requested one."""


def get_mbpp_split(row: object) -> str | None:
    """Return the MBPP split that contains the `task_id` of `row`, or None for any other row."""
    if not isinstance(row, (Document, Completion)) or row.task_id is None:
        return None
    return next((split for split, ids in _MBPP_TASK_IDS.items() if row.task_id in ids), None)


def find_split_keywords(name: str) -> set[str]:
    """Return the splits that the words of `name` denote, by the hub's keywords and `devtest`."""
    from datasets.data_files import SPLIT_KEYWORDS

    split_by_keyword = {
        keyword: str(split) for split, keywords in SPLIT_KEYWORDS.items() for keyword in keywords
    }
    split_by_keyword["devtest"] = "test"
    words = [  # as in `trainData` and `testset`
        re.sub("(data)?(set)?$", "", word.lower())
        for word in re.findall("[A-Z]*[a-z]+|[A-Z]+", name)
    ]
    return {split_by_keyword[word] for word in words if word in split_by_keyword}


def normalize_split_name(name: str) -> str:
    """Map `dev` to `validation`, `test_sft` to `test`, and so on. Other names are unchanged."""
    splits = find_split_keywords(name)
    return splits.pop() if len(splits) == 1 else name


def select_split(
    available: Collection[str],
    requested: str | None,
    source_name: str,
    order: Sequence[str] = SPLITS,
) -> str:
    """Return the split in `available` to read. None requests the first held-out one in `order`.

    Training rows never substitute for held-out ones, except by default in a source without others.
    """
    if len(available) == 1 and (requested is None or "train" not in available):
        candidates = list(available)
    elif requested is None:
        candidates = [split for split in order if split != "train"]
    elif requested == "train":
        candidates = ["train", "validation"]
    else:
        candidates = [requested]
    if selected := next((split for split in candidates if split in available), None):
        return selected
    raise MissingSplitError(
        f"{source_name} has no {requested or 'test or validation'} split, only: "
        f"{', '.join(sorted(available))}. Pass the split to use as the source."
    )


def select_declared_splits(
    declared: Collection[str],
    requested: str | None,
    source_name: str,
    order: Sequence[str] = SPLITS,
) -> tuple[list[str], str | None]:
    """Return the names in `declared` to read, and the normalized split that they belong to."""
    if requested == "all" or not declared:
        return list(declared), None
    split_by_name = {name: normalize_split_name(str(name)) for name in declared}
    selected = select_split(set(split_by_name.values()), requested, source_name, order)
    if selected in split_by_name:  # `test` takes precedence over `test_hard`
        return [selected], selected
    return [name for name, split in split_by_name.items() if split == selected], selected


def select_mbpp_split[T](
    items: Iterable[T],
    get_split: Callable[[T], str | None],
    requested: str | None,
    n: int | None,
    source_name: str,
) -> tuple[list[T], str | None]:
    """Return the first `n` items of one MBPP split, and that split, or None if there is only one.

    Items without a split are always included. At most `n` items per split are held in memory.
    """
    if requested == "all":
        return list(islice(items, n)), None
    preferred = requested or SPLITS[0]
    counts: Counter[str | None] = Counter()
    candidates = []
    for item in items:
        split = get_split(item)
        counts[split] += 1
        if n is None or counts[split] <= n:
            candidates.append(item)
        has_n_items = n is not None and counts[preferred] and counts[preferred] + counts[None] >= n
        if has_n_items and len(counts.keys() & SPLITS) > 1:
            break
    available = [split for split in SPLITS if split in counts]
    would_test_on_train = available == ["train"] and requested == "test"  # `select_split` raises
    if len(available) < 2 and not would_test_on_train:
        return candidates[:n], None
    selected = select_split(available, requested, source_name)
    return [item for item in candidates if get_split(item) in (selected, None)][:n], selected
