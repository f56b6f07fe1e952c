"""Which files of a checkpoint directory an output replaces, and which are protected as inputs."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from interp_audit.errors import InputError
from interp_audit.models.export.source_files import PROCESSOR_FILES, TOKENIZER_FILES
from interp_audit.models.tensor_io import VALUE_HEAD_FILES
from interp_audit.outputs.inputs import InputFiles
from interp_audit.outputs.model_card import MTIME_TOLERANCE, has_generated_card, has_user_card
from interp_audit.outputs.names import (
    ADAPTER_PATTERNS,
    ALIGNMENT_SIDES,
    CARD_FILE,
    MERGE_FILE,
    PAGE_FILE,
    is_generated_page,
    reject_other_results,
)
from interp_audit.outputs.reservation import OutputKind

_CONFIG_FILE = "config.json"
_STANDARD_FILES = (
    _CONFIG_FILE,
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
# What transformers reads from a model directory. Stale copies would change the new model.
_MODEL_PATTERNS = (
    *_STANDARD_FILES,
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    MERGE_FILE,
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model.bin.index.json",
    *VALUE_HEAD_FILES,
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
)
_INPUT_PATTERNS = (*_MODEL_PATTERNS, *ADAPTER_PATTERNS)
_OTHER_INPUT_PATTERNS = (CARD_FILE, "*.safetensors", "*.gguf", "*.model", "*.py", "*_config.json")


@dataclass(frozen=True)
class ModelDirectory(OutputKind):
    """An output that is one checkpoint directory."""

    has_card: bool  # whether the new model comes with a model card

    def list_expected_names(self, path: Path) -> list[str]:
        return [*_STANDARD_FILES, *([CARD_FILE, MERGE_FILE] if self.has_card else [])]

    def list_previous_names(self, path: Path) -> list[str]:
        names = _list_matches(path, _MODEL_PATTERNS)
        names += [CARD_FILE] if has_generated_card(path) else []
        return names + _list_generated_page(path)

    def validate_replaceable(self, path: Path) -> None:
        reject_other_results(path, MERGE_FILE)
        if names := _list_matches(path, ADAPTER_PATTERNS):
            raise InputError(
                f"{path} contains an adapter ({names[0]}), which transformers would apply to the "
                "new weights. Move it, or choose another `out`."
            )
        if self.has_card and has_user_card(path):
            raise InputError(
                f"{path / CARD_FILE} was written or edited by someone else, and the model card "
                "would replace it. Move it, or choose another `out`."
            )
        names = sorted({*_list_matches(path, _MODEL_PATTERNS)} - {*self.list_expected_names(path)})
        if name := next((name for name in names if not _belongs_to_model(path, name)), None):
            raise InputError(
                f"{path / name} belongs to no model there, and would be read as part of the "
                "new one. Move it, or choose another `out`."
            )


class AlignmentDirectory(OutputKind):
    """The output of `align`: one checkpoint directory for each of the two models."""

    subdirectories = ALIGNMENT_SIDES
    _side = ModelDirectory(has_card=True)

    def list_expected_names(self, path: Path) -> list[str]:
        names = self._side.list_expected_names(path)
        return [f"{side}/{name}" for side in ALIGNMENT_SIDES for name in names]

    def list_previous_names(self, path: Path) -> list[str]:
        return _list_generated_page(path) + [
            f"{side}/{name}"
            for side in ALIGNMENT_SIDES
            for name in self._side.list_previous_names(path / side)
        ]

    def validate_replaceable(self, path: Path) -> None:
        reject_other_results(path, *(f"{side}/{MERGE_FILE}" for side in ALIGNMENT_SIDES))
        for side in ALIGNMENT_SIDES:
            self._side.validate_replaceable(path / side)


def find_model_inputs(directory: Path) -> InputFiles:
    """Return the files of the checkpoint in `directory` that no output may overwrite."""
    names = _list_matches(directory, (*_INPUT_PATTERNS, *_OTHER_INPUT_PATTERNS))
    is_model_file = partial(_is_model_file, directory.resolve())
    return InputFiles.from_paths((directory / name for name in names), is_model_file)


def _belongs_to_model(directory: Path, name: str) -> bool:
    """Return whether `directory` has a checkpoint, and `name` was not added after a merge."""
    weight_names = _list_matches(directory, _WEIGHT_PATTERNS)
    if not weight_names or not (directory / _CONFIG_FILE).exists():
        return False
    if not (directory / MERGE_FILE).exists():
        return True
    merge_time = max((directory / known).lstat().st_mtime for known in [MERGE_FILE, *weight_names])
    return (directory / name).lstat().st_mtime <= merge_time + MTIME_TOLERANCE


def _is_model_file(directory: Path, path: Path) -> bool:
    """Return whether transformers would read `path` when it loads `directory`."""
    return path.parent == directory and any(map(path.match, _INPUT_PATTERNS))


def _list_matches(directory: Path, patterns: tuple[str, ...]) -> list[str]:
    """Return the relative paths of the files in `directory` that match any of `patterns`."""
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return [str(path.relative_to(directory)) for path in paths if not path.is_dir()]


def _list_generated_page(directory: Path) -> list[str]:
    """Return `[PAGE_FILE]` if this package generated that file in `directory`, else []."""
    return [PAGE_FILE] if is_generated_page(directory / PAGE_FILE) else []
