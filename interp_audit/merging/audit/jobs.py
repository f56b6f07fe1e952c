"""The units of work of an audit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from interp_audit.merging.audit.ledger_schema import Entry, JobKind
from interp_audit.merging.audit.model_reference import ModelReference
from interp_audit.merging.recipe import Recipe


@dataclass(frozen=True)
class Job:
    """The computation of one ledger entry."""

    kind: JobKind
    key: str
    dataset_keys: tuple[str, ...] = ()  # of the evaluation datasets
    recipe: Recipe | None = None


@dataclass(frozen=True)
class Task:
    """The jobs of one model or one pair, which run in one process and share loaded weights."""

    models: Sequence[ModelReference]
    context_length: int
    jobs: Sequence[Job]
    calibration_keys: Sequence[str] = ()
    base: ModelReference | None = None
    is_cross_tokenizer: bool = False

    def create_entry(self, job: Job, **fields: Any) -> Entry:
        """Return the ledger entry of `job`, whose outcome is in the `Entry` fields `fields`."""
        return Entry(
            kind=job.kind,
            key=job.key,
            a=self.models[0].name,
            b=self.models[1].name if len(self.models) > 1 else None,
            method=str(job.recipe) if job.recipe else None,
            **fields,
        )
