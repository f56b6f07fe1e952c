"""Datasets on the Hugging Face hub."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from interp_audit.data import blimp
from interp_audit.data.hub_errors import explain_hub_error
from interp_audit.data.readers.records import RawRecord, iterate_rows, number_records
from interp_audit.data.splits import normalize_split_name, select_declared_splits
from interp_audit.errors import InputError

MAX_HUB_ROWS = 1_000_000
_SPLIT_ORDER = ["validation", "test", "train"]


@dataclass(frozen=True)
class HubDataset:
    """A reference to the rows of one split, in one or more configs of the repository `id`."""

    id: str
    configs: Sequence[str | None] = (None,)
    split: str | None = None
    is_gated: bool = False
    has_splits: bool = True  # False for a benchmark, whose only split is named `train`
    is_streamed: bool = False  # for an unknown size; other datasets are cached and work offline
    requested_split: str | None = None  # resolved against the declared splits if `split` is None

    def read_records(self) -> tuple[Iterator[RawRecord], str | None]:
        """Return the records, and the normalized name of their split."""
        if self.split is not None:
            tables = (self._load_dataset(config, self.split) for config in self.configs)
            selected_split = normalize_split_name(self.split) if self.has_splits else None
            return self._stream_records(tables), selected_split
        with self._wrap_errors():
            tables_by_split = self._load_dataset(self.configs[0], split=None)
        names, selected_split = select_declared_splits(
            tables_by_split, self.requested_split, self.id, _SPLIT_ORDER
        )
        return self._stream_records(tables_by_split[name] for name in names), selected_split

    def _load_dataset(self, config: str | None, split: str | None) -> Any:
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request that is only telemetry
        return datasets.load_dataset(self.id, config, split=split, streaming=self.is_streamed)

    def _stream_records(self, tables: Iterable[Any]) -> Iterator[RawRecord]:
        """Yield the records of `tables`. Raise on reading past `MAX_HUB_ROWS` rows of one."""
        with self._wrap_errors():
            for table in tables:
                records = number_records(iterate_rows(table), self.id)
                yield from islice(records, MAX_HUB_ROWS)
                if next(records, None):
                    raise InputError(
                        f"{self.id} has over {MAX_HUB_ROWS:,} rows. Set `n`, or use a smaller "
                        "split."
                    )

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        """Convert any error of a hub request to an `InputError`."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # `datasets`, the hub client and HTTP have no common base class
            message = explain_hub_error(error, f"datasets/{self.id}", self.is_gated)
            raise InputError(f"{message} You can also pass the data as a file.") from error


def resolve_hub_dataset(source: str, split: str | None = None) -> HubDataset | None:
    """Return the dataset that `source` names, or None if `source` is not a dataset name.

    `split` is mapped to the dataset's closest split. None selects its held-out split.
    """
    name, *options = source.split(":")
    match [name.lower(), *options]:
        case ["wikitext"]:
            size = 2 if split == "train" else 103  # 103's training split exceeds MAX_HUB_ROWS
            config = f"wikitext-{size}-raw-v1"
            return HubDataset("Salesforce/wikitext", [config], split or "validation")
        case ["flores", language]:
            hub_split = "dev" if split in ("train", "validation") else "devtest"
            return HubDataset("openlanguagedata/flores_plus", [language], hub_split, is_gated=True)
        case ["blimp"]:
            return HubDataset("nyu-mll/blimp", blimp.PARADIGMS, "train", has_splits=False)
        case ["multiblimp", language]:
            return HubDataset("jumelet/multiblimp", [language.lower()], "train", has_splits=False)
        case ["gsm8k"]:
            hub_split = "test" if split in (None, "test") else "train"
            return HubDataset("openai/gsm8k", ["main"], hub_split)
        case ["mbpp"]:
            return HubDataset("google-research-datasets/mbpp", ["full"], split or "test")
        case ["hf", hub_id, *selectors] if hub_id and len(selectors) <= 2:
            config, _, hub_split = ":".join(selectors).partition(":")
            return HubDataset(
                hub_id, [config or None], hub_split or None, is_streamed=True, requested_split=split
            )
    return None
