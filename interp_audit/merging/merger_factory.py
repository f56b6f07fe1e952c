"""Build a `Merger`, and its provenance, from the options that `merge` and `align` share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from interp_audit.data.readers.dispatch import find_blank_lines
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Dataset, Sources, to_source_list
from interp_audit.data.sources import Source
from interp_audit.errors import InputError
from interp_audit.files import strip_directory
from interp_audit.hooks.functional_model import FunctionalModel
from interp_audit.merging.calibration import Parent
from interp_audit.merging.inputs import MergeInput, validate_runnable
from interp_audit.merging.merger import Merger, MergeSettings
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.records import DataInfo, Provenance
from interp_audit.validation import validate_integer, validate_one_per_model


@dataclass(frozen=True)
class MergerFactory:
    settings: MergeSettings
    sources: Sequence[Source]  # of calibration text
    full_datasets: Sequence[Dataset]  # the rows that were read from each source
    datasets: Sequence[Dataset]  # the first `n` rows of each

    @classmethod
    def from_options(
        cls,
        calibration: Sources | None,
        n: int | None,
        column: ColumnNames,
        tokens: int | None,
        context: int,
        steps: int,
        seed: int,
        density: float | None = None,
    ) -> MergerFactory:
        """Validate the options, and read the calibration text.

        Of a source with splits, the training split is read, so that no evaluation text is used.
        """
        settings = MergeSettings(
            density=density,
            tokens=None if tokens is None else validate_integer("tokens", tokens, 256),
            context=validate_integer("context", context, 8),
            steps=validate_integer("steps", steps, 1),
            seed=validate_integer("seed", seed, 0),
        )
        if calibration is None and (n is not None or column):
            raise InputError("`n` and `column` apply only to `calibration`, which is not set.")
        sources = to_source_list(calibration)
        row_count = None if n is None else validate_integer("n", n, 1)
        # Several sources are read in full, so that they can be validated as parallel text.
        read_limit = None if len(sources) > 1 else row_count
        full_datasets = [
            Dataset.from_source(source, "train", read_limit, column) for source in sources
        ]
        datasets = [
            replace(
                dataset, rows=dataset.examples[:row_count], source=strip_directory(dataset.source)
            )
            for dataset in full_datasets
        ]
        return cls(settings, sources, full_datasets, datasets)

    def validate_datasets(self, parent_count: int, parallel: bool) -> None:
        """Require at most one dataset or one per parent, and with `parallel`, matching rows."""
        validate_one_per_model("calibration", self.datasets, parent_count)
        if parallel:
            validate_parallel_datasets(self.sources, self.full_datasets)

    def create_merger(
        self,
        parents: Sequence[LazyCheckpoint],
        merge_weights: Sequence[float],
        device_config: DeviceConfig,
        base: LazyCheckpoint | None = None,
        merger_class: type[Merger] = Merger,
    ) -> Merger:
        """Load `parents` in at least float32, and return a `merger_class` over them."""
        validate_runnable(parents[0])
        functional_model = FunctionalModel(parents[0].to(device_config.with_compute_dtype()))
        return merger_class(
            functional_model,
            [Parent.from_checkpoint(model, functional_model, sample_cache={}) for model in parents],
            merge_weights,
            self.settings,
            base=base,
            datasets=[dataset.rows for dataset in self.datasets],
            preserve_basis=any(parent.extra_tensor_loaders for parent in parents),
        )

    def build_provenance(self, inputs: Sequence[MergeInput], uses_text: bool = True) -> Provenance:
        """Return the record of the input models, the calibration text and the seed."""
        default_source = "sampled from the parents" if uses_text else "none"
        data = DataInfo.from_parts([dataset.info for dataset in self.datasets], default_source)
        models = {model.checkpoint.name: model.info for model in inputs}
        return Provenance(models=models, data=data, seed=self.settings.seed)

    def collect_notes(self, inputs: Sequence[MergeInput]) -> list[str]:
        """Return the notes from reading `inputs` and the calibration text."""
        model_notes = [note for model in inputs for note in model.notes]
        return model_notes + [note for dataset in self.datasets for note in dataset.notes]


def validate_parallel_datasets(sources: Sequence[Source], datasets: Sequence[Dataset]) -> None:
    """Raise if `datasets` differ in row count, or their files in the positions of blank lines."""
    if len({len(dataset.rows) for dataset in datasets}) > 1:
        sizes = " and ".join(f"{dataset.source} has {len(dataset.rows):,}" for dataset in datasets)
        raise InputError(f"Parallel texts need equal numbers of rows, but {sizes}.")
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | Path)]
    path_by_blank_lines = {}
    for path in paths:
        if line_numbers := find_blank_lines(path):
            path_by_blank_lines[frozenset(line_numbers)] = path
    if len(path_by_blank_lines) > 1:
        (lines_a, path_a), (lines_b, path_b), *_ = path_by_blank_lines.items()
        raise InputError(
            f"{path_a} and {path_b} have blank lines at different positions, first at line "
            f"{min(lines_a ^ lines_b)}, so their rows may be misaligned. Remove those lines and "
            "their translations."
        )
