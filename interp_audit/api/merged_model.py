"""The models that `merge` and `align` return."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from interp_audit.errors import InputError
from interp_audit.files import StrPath
from interp_audit.hooks.model import HookedTransformer, is_bridge_attribute
from interp_audit.models.devices import DeviceConfig
from interp_audit.models.export.model_directory import AlignmentDirectory
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.resolution import resolve_checkpoint
from interp_audit.outputs.inputs import InputFiles
from interp_audit.outputs.names import ALIGNMENT_SIDES, MERGE_FILE
from interp_audit.outputs.reservation import Output, reserve_output
from interp_audit.reports.merge import AlignResult, MergeResult

# Python records the attributes that a class's methods assign to `self`.
_INSTANCE_ATTRIBUTES = HookedTransformer.__static_attributes__  # type: ignore[attr-defined]


class _ReportMixin:
    """Delegates printing and JSON serialization to `report`."""

    report: MergeResult | AlignResult

    def to_json(self) -> str:
        return self.report.to_json()

    def __rich__(self) -> RenderableType:
        return self.report.__rich__()

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


class MergedModel(_ReportMixin, HookedTransformer):
    """A `HookedTransformer` with a `report`, whose fields it also exposes as attributes.

    Its weights are loaded and hooked when they are first used.
    """

    control: HookedTransformer | None = None  # after `distill`: the first parent, trained equally
    _load_checkpoint: Callable[[], LazyCheckpoint] | None = None  # None once the model is hooked

    def __init__(
        self,
        name: str,
        report: MergeResult | AlignResult,
        load_checkpoint: Callable[[], LazyCheckpoint],
    ) -> None:
        self.name = name
        self.report = report
        self._load_checkpoint = load_checkpoint

    @classmethod
    def from_checkpoint(
        cls, name: str, report: MergeResult | AlignResult, checkpoint: LazyCheckpoint
    ) -> MergedModel:
        """Read every tensor of `checkpoint` now, and hook them on first use."""
        materialized = checkpoint.materialize()
        return cls(name, report, lambda: materialized)

    @classmethod
    def from_directory(
        cls, name: str, report: MergeResult, directory: Path, device_config: DeviceConfig
    ) -> MergedModel:
        """Read the merge from `directory` on first use, if its record still equals `report`."""
        resolved_directory = directory.resolve()

        def load_checkpoint() -> LazyCheckpoint:
            record_file = resolved_directory / MERGE_FILE
            if not record_file.is_file() or record_file.read_text("utf-8") != report.to_json():
                raise InputError(f"{directory} no longer holds this merge, which was never loaded.")
            checkpoint = LazyCheckpoint.from_checkpoint(
                resolve_checkpoint(resolved_directory, any_architecture=True)
            )
            if checkpoint.architecture is None:
                raise InputError(f"The merge is in {directory}, but only transformers can run it.")
            return checkpoint.to(device_config, copy=True)

        model = cls(name, report, load_checkpoint)
        model.directory = resolved_directory
        return model

    def __getattr__(self, name: str) -> Any:
        # While `copy` and `pickle` rebuild an instance, it has no report yet.
        if "report" in vars(self) and name in type(self.report).model_fields:
            return getattr(self.report, name)
        # Only the attributes of a hooked model load it. Rich and IPython probe for other names.
        needs_model = name in _INSTANCE_ATTRIBUTES or is_bridge_attribute(name)
        if self._load_checkpoint is None or not needs_model:
            return super().__getattr__(name)
        checkpoint = replace(self._load_checkpoint(), name=self.name)
        hooked = HookedTransformer.from_lazy_checkpoint(checkpoint)
        vars(self).update(vars(hooked), directory=self.directory)
        self._load_checkpoint = None
        return getattr(self, name)

    def to_lazy_checkpoint(self) -> LazyCheckpoint:
        """Return its current weights, without hooking the model."""
        return self._load_checkpoint() if self._load_checkpoint else super().to_lazy_checkpoint()

    def _describe_attachments(self) -> list[str]:
        return [] if self._load_checkpoint else super()._describe_attachments()

    def _get_sidecar_files(self) -> dict[str, str]:
        return self.report.get_sidecar_files()

    def _get_input_files(self) -> InputFiles:
        return self.report.get_input_files()


class Alignment(_ReportMixin):
    """The aligned models `a` and `b`, and their `report`. It unpacks as `a, b`."""

    def __init__(self, report: AlignResult, a: MergedModel, b: MergedModel) -> None:
        self.report = report
        self.a = a
        self.b = b

    def __iter__(self) -> Iterator[MergedModel]:
        return iter((self.a, self.b))

    def __getattr__(self, name: str) -> Any:
        if name not in AlignResult.model_fields:
            raise AttributeError(f"An alignment has no {name!r}; its models are .a and .b")
        return getattr(self.report, name)

    def save(self, out: StrPath, force: bool = False) -> Path:
        """Write the models as the Hugging Face checkpoint directories `a/` and `b/`.

        Args:
            out: The directory that receives both.
            force: Whether to replace an earlier output in `out`.

        Returns:
            The path of `out`.
        """
        inputs = self.report.get_input_files()
        with reserve_output(out, force, AlignmentDirectory(), inputs) as output:
            self.write_to(output)
        return output.path

    def write_to(self, output: Output) -> None:
        """Write both checkpoints to the reserved `output`, atomically."""
        sidecar_files = self.report.get_sidecar_files()
        with output.stage() as directory:
            for side, model in zip(ALIGNMENT_SIDES, self, strict=True):
                model.to_lazy_checkpoint().write_directory(directory / side, sidecar_files)
