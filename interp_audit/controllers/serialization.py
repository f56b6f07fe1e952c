"""Read and write controller files, in ntkmirror's format: a dictionary saved with `torch.save`.

The fields that ntkmirror does not have are stored under `metadata["interp_audit"]`.
"""

import io
import time
import warnings
import zipfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import ConfigDict, Field, ValidationError
from torch import Tensor

from interp_audit.controllers.model_signature import ModelSignature
from interp_audit.errors import InputError
from interp_audit.formatting import summarize_error
from interp_audit.records import Record, describe_validation_error

FORMAT_VERSION = 1  # of metadata["interp_audit"]
MAX_FILE_BYTES = 256 * 2**20  # uncompressed
MAX_LOG_GATE_LIMIT = 10.0  # a scale factor of about 22,000
_METADATA_KEY = "interp_audit"
_METADATA_SIGNATURE_FIELDS = ("weight_sample", "branch")


class FitSettings(Record):
    """The validated arguments of `fit`."""

    gates: int
    max_log_gate: float
    layers: list[int]
    steps: int | None
    tolerance: float
    context: int | None
    n: int | None
    seed: int


class ComponentReference(Record):
    """One of the controllers that a composition was made from."""

    name: str
    fingerprint: str
    weight: float


class ControllerProvenance(Record):
    """How a controller was made: by a `fit`, or by composing `parts`."""

    fit: FitSettings | None = None
    parts: list[ComponentReference] = Field(default_factory=list)
    # The `text_hash` of each row, so that it is not mistaken for held-out data.
    trained_on: list[int] = Field(default_factory=list)
    validated_on: list[int] = Field(default_factory=list)


class ControllerFields(NamedTuple):
    """The fields of `Controller` that a file stores, in the same order."""

    signature: ModelSignature
    flat_indices: Tensor
    raw: Tensor
    max_log_gate: float
    provenance: ControllerProvenance


class _StoredGates(Record):
    """The keys of the file that are not part of the `ModelSignature`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    layer_indices: Tensor
    channel_indices: Tensor
    raw: Tensor
    max_log_gate: float = Field(gt=0, le=MAX_LOG_GATE_LIMIT)
    schema_version: Literal[1, 2] = 1
    theory_version: Literal["activation_control"] = "activation_control"
    metadata: dict[Any, Any] | None = None


def serialize_controller(fields: ControllerFields) -> bytes:
    """Return the content of the controller file that stores `fields`."""
    signature = fields.signature
    signature_fields = signature.model_dump()
    metadata = {"format_version": FORMAT_VERSION}
    metadata |= {key: signature_fields.pop(key) for key in _METADATA_SIGNATURE_FIELDS}
    if signature.branch:
        # ntkmirror composes only files with equal revisions, and stores the requested revision:
        # None by default. The resolved commit therefore goes into the metadata.
        metadata["commit"] = signature_fields["model_revision"]
        is_default_branch = signature.branch == "main"
        signature_fields["model_revision"] = None if is_default_branch else signature.branch
    content = {
        "schema_version": 2,
        "theory_version": "activation_control",
        **signature_fields,
        "tokenizer_name": signature.model_name,
        "tokenizer_revision": signature_fields["model_revision"],
        "layer_indices": fields.flat_indices // signature.hidden_size,
        "channel_indices": fields.flat_indices % signature.hidden_size,
        "raw": fields.raw.clone(),  # a view would be saved with all of its storage
        "max_log_gate": float(fields.max_log_gate),
        "created_at": time.time(),
        "metadata": {_METADATA_KEY: metadata | fields.provenance.model_dump()},
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def read_controller_file(path: Path) -> ControllerFields:
    """Read and validate the controller file at `path`."""
    content = _load_archive(path)
    try:
        gates = _StoredGates.model_validate(content)
        metadata = dict((gates.metadata or {}).get(_METADATA_KEY, {}))
        version = metadata.get("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has the newer format {version}. Upgrade interp-audit.")
        signature_fields = {key: metadata.get(key) for key in _METADATA_SIGNATURE_FIELDS}
        signature_fields["model_revision"] = metadata.get("commit", content.get("model_revision"))
        signature = ModelSignature.model_validate(content | signature_fields)
        _validate_gate_tensors(gates, signature)
        flat_indices = _compute_flat_indices(gates, signature)
        provenance = ControllerProvenance.model_validate(metadata)
    except InputError:
        raise
    except ValidationError as error:
        description = describe_validation_error(error)
        raise InputError(f"{path} is not a controller. {description}.") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a controller: {summarize_error(error)}.") from error
    raw = gates.raw.detach().float()
    return ControllerFields(signature, flat_indices, raw, gates.max_log_gate, provenance)


def _load_archive(path: Path) -> Any:
    """Load `path` with `torch.load`, which checks neither size nor checksums, after doing so."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} is not a controller: its uncompressed size is over "
                    f"{MAX_FILE_BYTES // 2**20} MiB."
                )
            if archive.testzip():
                raise InputError(f"{path} is corrupted: checksum mismatch. Copy or fit it again.")
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror or error}.") from error
    except Exception as error:  # zipfile and the unpickler each raise many exception types
        raise InputError(
            f"{path} is not a controller: it is truncated, or is not a torch.save file of plain "
            "values and tensors. No code in it was executed."
        ) from error


def _validate_gate_tensors(gates: _StoredGates, signature: ModelSignature) -> None:
    """Raise ValueError unless the tensors have valid shapes, dtypes and values for `signature`."""
    layers, channels, raw = gates.layer_indices, gates.channel_indices, gates.raw
    if not all(map(_is_dense_vector, (layers, channels, raw))):
        raise ValueError("layer_indices, channel_indices and raw must be dense 1-D tensors")
    max_gate_count = signature.n_layers * signature.hidden_size
    if not 0 < len(layers) == len(channels) == len(raw) <= max_gate_count:
        raise ValueError(
            "layer_indices, channel_indices and raw must have the same length, from 1 to "
            "n_layers × hidden_size"
        )
    if not raw.is_floating_point() or not raw.float().isfinite().all():
        raise ValueError("raw must contain finite floating-point numbers")
    _validate_indices("layer_indices", layers, signature.n_layers)
    _validate_indices("channel_indices", channels, signature.hidden_size)


def _is_dense_vector(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested
    return is_dense and tensor.ndim == 1


def _validate_indices(name: str, indices: Tensor, size: int) -> None:
    """Raise ValueError unless `indices` are integers in [0, size)."""
    is_integer = indices.dtype in (torch.int64, torch.int32)
    if not is_integer or indices.min() < 0 or indices.max() >= size:
        raise ValueError(f"{name} must contain integers from 0 to {size - 1}")


def _compute_flat_indices(gates: _StoredGates, signature: ModelSignature) -> Tensor:
    """Return layer · hidden_size + channel for each gate. Raise ValueError for a duplicate."""
    flat_indices = gates.layer_indices.long() * signature.hidden_size + gates.channel_indices
    if len(flat_indices.unique()) < len(flat_indices):
        raise ValueError("it has two gates with the same layer and channel")
    return flat_indices
