"""Resolve the arguments of an audit's groups. Each model and each data source is read once."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Dataset, to_source_list
from interp_audit.data.sources import Source
from interp_audit.errors import InputError
from interp_audit.files import strip_directory
from interp_audit.formatting import format_count, make_names_unique
from interp_audit.hooks.model_loader import ModelInput
from interp_audit.merging.audit.config import NO_MINIMAL_PAIRS, GroupConfig, is_no_minimal_pairs
from interp_audit.merging.audit.evaluation_dataset import EvaluationDataset
from interp_audit.merging.audit.ledger_schema import CorpusPlan
from interp_audit.merging.audit.model_reference import ModelReference
from interp_audit.merging.audit.planner import CalibrationDataset, Group
from interp_audit.merging.inputs import (
    describe_checkpoint,
    get_unique_model_names,
    read_input,
    validate_runnable,
)
from interp_audit.merging.merger_factory import validate_parallel_datasets
from interp_audit.merging.recipe import Recipe
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.loading import load_config, load_tokenizer
from interp_audit.models.resolution import resolve_checkpoint
from interp_audit.records import compute_fingerprint
from interp_audit.validation import broadcast_to_models, validate_integer


@dataclass
class AuditInputResolver:
    """Turns `GroupConfig`s into `Group`s, and collects their distinct inputs and the notes."""

    device_config: DeviceConfig
    max_row_count: int | None  # per evaluation source
    column: ColumnNames
    is_remote: bool  # whether the jobs run on a Ray cluster, whose devices are not known here
    models: dict[object, ModelReference] = field(default_factory=dict)  # by argument key
    evaluation_datasets: dict[str, EvaluationDataset] = field(default_factory=dict)
    calibration_datasets: dict[str, CalibrationDataset] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _tokenizers: dict[str, Any] = field(default_factory=dict)
    _dataset_cache: dict[object, Dataset] = field(default_factory=dict)

    def resolve_groups(self, configs: Mapping[str, GroupConfig]) -> list[Group]:
        """Return one group per config. Methods and data are validated before any download."""
        recipes, datasets = {}, {}
        for name, config in configs.items():
            recipes[name] = _parse_methods(config.methods)
            datasets[name] = self._load_evaluation_datasets(config)
        distinct_models = {
            _get_argument_key(model): model
            for config in configs.values()
            for model in config.list_models()
        }
        model_names = get_unique_model_names(list(distinct_models.values()))
        for (key, model), name in zip(distinct_models.items(), model_names, strict=True):
            self.models[key] = self._resolve_model(model, name)
        return [
            self._build_group(name, config, recipes[name], datasets[name])
            for name, config in configs.items()
        ]

    def _build_group(
        self,
        name: str,
        config: GroupConfig,
        recipes: list[Recipe] | None,
        datasets: list[EvaluationDataset],
    ) -> Group:
        """Assemble a group from the resolved models, and load its calibration text."""
        parents = [self.models[_get_argument_key(model)] for model in config.models]
        # A model may be listed twice.
        parent_names = make_names_unique([parent.name for parent in parents])
        calibration_datasets = self._load_calibration_datasets(config, parents, datasets)
        context = None if config.context is None else validate_integer("context", config.context, 2)
        group = Group(
            name=name,
            parents=list(map(ModelReference.with_name, parents, parent_names)),
            evaluation_datasets=datasets,
            calibration_datasets=calibration_datasets,
            requested_recipes=recipes,
            base=self.models.get(_get_argument_key(config.base)),
            joint=self.models.get(_get_argument_key(config.joint)),
            varies=config.varies,
            context_length=context,
        )
        if group.is_cross_tokenizer and len({dataset.plan.key for dataset in datasets}) == 1:
            self.notes.append(
                f"The tokenizers differ, but only {datasets[0].plan.name} is scored. If the models "
                "differ in language, give one data source per model."
            )
        return group

    def _resolve_model(self, model: ModelInput, name: str) -> ModelReference:
        """Return a reference to `model`. For a path or a hub id, no weights are loaded."""
        if isinstance(model, str | os.PathLike):
            checkpoint = resolve_checkpoint(model)
            tokenizer = load_tokenizer(checkpoint.directory, name)
            header = LazyCheckpoint(
                name, load_config(checkpoint), tokenizer, generation_config=None, tensor_loaders={}
            )
            validate_runnable(header)
            info = describe_checkpoint(checkpoint, header, self.device_config)
            reference = ModelReference.from_checkpoint(checkpoint, header, info, self.is_remote)
        else:
            merge_input = read_input(model, name, self.device_config)
            self.notes += merge_input.notes
            validate_runnable(merge_input.checkpoint)
            reference = ModelReference.from_loaded_model(merge_input.checkpoint, merge_input.info)
        if self.is_remote:
            reference = replace(reference, info=reference.info.model_copy(update={"device": "ray"}))
        header = reference.header
        shared_tokenizer = self._tokenizers.setdefault(reference.tokenizer_id, header.tokenizer)
        return replace(reference, header=replace(header, tokenizer=shared_tokenizer))

    def _read_dataset(self, source: Source, split: str | None, column: ColumnNames) -> Dataset:
        """Read `source`, or return it from the cache. With a `split`, all rows are read."""
        key = (_get_argument_key(source), split, bool(column))
        if key not in self._dataset_cache:
            row_limit = None if split else self.max_row_count
            dataset = Dataset.from_source(source, split, row_limit, column)
            self._dataset_cache[key] = replace(dataset, source=strip_directory(dataset.source))
            self.notes += self._dataset_cache[key].notes
        return self._dataset_cache[key]

    def _load_evaluation_datasets(self, config: GroupConfig) -> list[EvaluationDataset]:
        """Return one dataset per parent. Distinct datasets get distinct names."""
        text_sources, pair_sources = _select_evaluation_sources(config)
        datasets = list(map(self._load_evaluation_dataset, text_sources, pair_sources))
        distinct = {dataset.plan.key: dataset for dataset in datasets}
        names = make_names_unique([dataset.plan.name for dataset in distinct.values()])
        renamed = {
            key: dataset.with_name(name)
            for (key, dataset), name in zip(distinct.items(), names, strict=True)
        }
        return [renamed[dataset.plan.key] for dataset in datasets]

    def _load_evaluation_dataset(
        self, text_source: Source, pair_source: Source
    ) -> EvaluationDataset:
        """Return the text and the minimal pairs of one language."""
        text = self._read_dataset(text_source, split=None, column=self.column)
        pairs = None
        if not is_no_minimal_pairs(pair_source):
            pairs = self._read_dataset(pair_source, split=None, column=None)
            if not pairs.has_minimal_pairs:
                raise InputError(
                    f"{pairs.source} has no minimal pairs. `minimal_pairs` needs the columns good "
                    "and bad."
                )
        key = compute_fingerprint([text.info.fingerprint, pairs and pairs.info.fingerprint])
        plan = CorpusPlan(
            key=key, name=text.source, data=text.info, minimal_pairs=pairs.info if pairs else None
        )
        dataset = EvaluationDataset(plan, text.examples, pairs.rows if pairs else [])
        return self.evaluation_datasets.setdefault(key, dataset)

    def _load_calibration_datasets(
        self,
        config: GroupConfig,
        parents: Sequence[ModelReference],
        evaluation_datasets: Sequence[EvaluationDataset],
    ) -> list[CalibrationDataset]:
        """Return one dataset per parent, or none, without the rows that are also evaluated.

        Across tokenizers the datasets are parallel, so the translations of such rows are excluded
        too.
        """
        sources = to_source_list(config.calibration)
        sources = broadcast_to_models("calibration", sources, len(parents))
        if not sources:
            return []
        datasets = [self._read_dataset(source, "train", self.column) for source in sources]
        is_parallel = any(map(parents[0].has_different_tokenizer, parents[1:]))
        if is_parallel:
            validate_parallel_datasets(sources, datasets)
        evaluated_rows = {repr(row) for dataset in evaluation_datasets for row in dataset.examples}
        leaked_indices = [
            {index for index, row in enumerate(dataset.examples) if repr(row) in evaluated_rows}
            for dataset in datasets
        ]
        if is_parallel:
            leaked_indices = [set().union(*leaked_indices)] * len(datasets)
        return list(map(self._build_calibration_dataset, datasets, leaked_indices))

    def _build_calibration_dataset(
        self, dataset: Dataset, excluded_indices: set[int]
    ) -> CalibrationDataset:
        """Return `dataset` without the rows at `excluded_indices`, and note their count."""
        rows = [row for index, row in enumerate(dataset.rows) if index not in excluded_indices]
        if not rows:
            raise InputError(
                f"Every row of {dataset.source} is evaluated, so it cannot be the calibration text."
            )
        if excluded_indices:
            row_count = format_count(len(excluded_indices), "evaluation row")
            self.notes.append(f"Excluded from calibration: {row_count} of {dataset.source}.")
        key = replace(dataset, rows=rows).info.fingerprint
        return self.calibration_datasets.setdefault(key, CalibrationDataset(key, rows))


def _get_argument_key(argument: object) -> object:
    """Return a cache key: the text of a name or a path, or else the object's identity."""
    return os.fspath(argument) if isinstance(argument, str | os.PathLike) else id(argument)


def _select_evaluation_sources(config: GroupConfig) -> tuple[list[Source], list[Source]]:
    """Return the text source and the minimal-pair source of each parent, with defaults applied.

    The bundled English minimal pairs are the default only if all parents have the same text.
    """
    parent_count = len(config.models)
    text_sources = to_source_list(config.data) or ["sample"]
    text_sources = broadcast_to_models("data", text_sources, parent_count)
    is_monolingual = len(set(map(_get_argument_key, text_sources))) == 1
    default_pair_source = "sample-pairs" if is_monolingual else NO_MINIMAL_PAIRS
    pair_sources = to_source_list(config.minimal_pairs) or [default_pair_source]
    if not is_monolingual and len(pair_sources) == 1 and not is_no_minimal_pairs(pair_sources[0]):
        raise InputError(
            "`data` has one source per model, so `minimal_pairs` needs one per model too. Use "
            f"{NO_MINIMAL_PAIRS} for a language without minimal pairs."
        )
    return text_sources, broadcast_to_models("minimal_pairs", pair_sources, parent_count)


def _parse_methods(methods: str | Iterable[str] | None) -> list[Recipe] | None:
    """Return the distinct recipes in `methods`, which commas or semicolons may separate."""
    if methods is None:
        return None
    text = methods if isinstance(methods, str) else ",".join(methods)
    recipes = [Recipe.parse(name) for name in text.replace(";", ",").split(",") if name.strip()]
    if not recipes:
        raise InputError("`methods` names no method. Separate them by commas: average,rotate.")
    return list(dict.fromkeys(recipes))
