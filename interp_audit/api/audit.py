"""The `audit` function."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

import torch

from interp_audit.api.input_files import find_input_files
from interp_audit.data.schemas.registry import ColumnNames
from interp_audit.data.selection import Sources
from interp_audit.defaults import INTERPOLATION_POINTS, TRAINING_STEPS
from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.model_loader import ModelInput
from interp_audit.merging.audit.audit_config import AuditConfig
from interp_audit.merging.audit.config import GroupConfig, read_groups
from interp_audit.merging.audit.pipeline import run_audit
from interp_audit.merging.audit.ray_executor import validate_ray_options
from interp_audit.merging.inputs import validate_model_list
from interp_audit.outputs.reservation import reserve_optional_output
from interp_audit.reports.audit.result import AuditResult
from interp_audit.reports.run_directory import AuditDirectory, lock_report_files


def audit(
    models: Iterable[ModelInput] | None = None,
    *,
    groups: StrPath | None = None,
    methods: str | Iterable[str] | None = None,
    base: ModelInput | None = None,
    joint: ModelInput | None = None,
    data: Sources | None = None,
    minimal_pairs: Sources | None = None,
    n: int | None = None,
    column: ColumnNames = None,
    context: int | None = None,
    points: int = INTERPOLATION_POINTS,
    calibration: Sources | None = None,
    tokens: int | None = None,
    steps: int = TRAINING_STEPS,
    density: float | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    ray: str | None = None,
    out: StrPath | None = None,
    force: bool = False,
) -> AuditResult:
    """Merge every pair of models by every method, and evaluate each merge's loss and accuracy.

    If the models differ in language, give `data`, `minimal_pairs` and `calibration` as lists with
    one source per model.

    Args:
        models: Two or more short names, hub ids, checkpoint directories or loaded models. The
            earlier model of a pair is the anchor, to which the other is aligned.
        groups: A TOML file of named groups of models, instead of `models`. An argument that is
            also a key of that file overrides the key in every group.
        methods: The merge methods, as a list or separated by commas. By default, `average` and a
            set of gradient-free alignments and corrections.
        base: The model that the parents were fine-tuned from. It adds `task-arithmetic` and `ties`,
            unless one of `methods` already needs a base.
        joint: A model that was trained on all the languages, which is evaluated for comparison.
        data: The text on which loss is measured. By default, the bundled `sample`.
        minimal_pairs: The minimal pairs on which accuracy is measured, or "none". By default, the
            bundled `sample-pairs` if all models have the same `data`, and otherwise none.
        n: Use only the first `n` rows of text, and `n` minimal pairs per paradigm.
        column: The text column of `data` and `calibration`.
        context: Tokens per window of `data`. By default, the shortest context of a group's models.
        points: Points per interpolation curve, including its ends; at least 3.
        calibration: The text for alignment, correction and training, from which evaluated rows are
            excluded. By default, it is sampled from the parents.
        tokens: Calibration tokens per step of a method. By default, each step has its own count.
        steps: Training steps of `learned` and `distill`.
        density: The fraction of each task vector that `ties` and `dare` keep, in (0, 1].
        seed: The seed of sampling, training and the permutation tests.
        device: "cpu", "cuda" or a device such as "cuda:1". By default, a GPU if there is one.
        dtype: "float32", the default, or "float64".
        ray: The address of a Ray cluster to run on, "auto" for the running one, or "local" to
            start one.
        out: The run directory. Each result is appended to its ledger at once, so a later call
            computes only what is missing. By default, nothing is written.
        force: Write to `out` even if it holds something other than an audit's ledger.

    Returns:
        The result, with one entry of `records` per pair and method, and their means in `summary`.

    Raises:
        InputError: If an argument is invalid, or if every merge failed.
    """
    overrides = GroupConfig(
        methods=methods,
        data=data,
        minimal_pairs=minimal_pairs,
        calibration=calibration,
        base=base,
        joint=joint,
        context=context,
    )
    group_configs = _build_group_configs(models, groups, overrides)
    config = AuditConfig.from_options(
        tokens=tokens,
        steps=steps,
        density=density,
        seed=seed,
        points=points,
        device=device,
        dtype=dtype,
        ray=ray,
    )
    all_models = [model for group in group_configs.values() for model in group.list_models()]
    all_sources = [source for group in group_configs.values() for source in group.list_sources()]
    if ray:
        validate_ray_options(ray, device, all_models)
    inputs = find_input_files(all_models, all_sources, [groups])
    with reserve_optional_output(out, force, AuditDirectory(), inputs) as output:
        run = run_audit(group_configs, config, n=n, column=column, output=output)
        result = AuditResult.from_ledgers([run.ledger], run.reused_count)
        # `report` may be writing the same files from an earlier state of the ledger.
        with lock_report_files(output.path) if output else nullcontext():
            result.finish_job(inputs, output)
    if not result.summary:
        reason = next(record.reason for record in result.records if record.status == "failed")
        raise InputError(f"Every merge failed. The first reason: {reason}")
    return result


def _build_group_configs(
    models: Iterable[ModelInput] | None, groups_file: StrPath | None, overrides: GroupConfig
) -> dict[str, GroupConfig]:
    """Return one group of `models`, or the groups in `groups_file`, with `overrides` applied."""
    if groups_file is None:
        return {"models": replace(overrides, models=validate_model_list(models))}
    if models:
        raise InputError("Give either models or `groups`, not both.")
    file_configs = read_groups(groups_file)
    return {name: overrides.with_defaults(config) for name, config in file_configs.items()}
