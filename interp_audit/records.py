"""The base class of stored values, and the provenance that every result records."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from interp_audit.version import VERSION

Interval = tuple[float, float] | None


class Record(BaseModel):
    """A frozen value that is always valid JSON: an undefined number is None, never NaN."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class RoundingNoise(Record):
    """Root mean squares over `n` values of the metric `figure`, in half precision and float32."""

    figure: str
    n: int
    effect: float  # of the values in float32
    noise: float  # of their differences from those in half precision


class ModelInfo(Record):
    source: str  # hub id, directory or "in-memory"
    revision: str | None  # hub commit, or a hash of a directory's files
    family: str
    parameters: int
    layers: int
    dtype: str
    device: str
    attached: list[str] = []  # the hooks and interventions that acted during the run
    rounding_kl: float | None = None  # in half precision, from a float32 pass
    rounding: list[RoundingNoise] = Field(default=[], exclude_if=lambda entries: not entries)


class DataInfo(Record):
    source: str
    fingerprint: str
    n: int

    @classmethod
    def from_parts(cls, parts: Sequence[DataInfo], empty_source: str = "none") -> DataInfo:
        """Describe several sources as one. Without `parts`, its source is `empty_source`."""
        return cls(
            source=" and ".join(part.source for part in parts) or empty_source,
            fingerprint=", ".join(part.fingerprint for part in parts),
            n=sum(part.n for part in parts),
        )


def _get_library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("torch", "transformers", "transformer-lens")}


class Provenance(Record):
    models: dict[str, ModelInfo]
    data: DataInfo
    seed: int
    version: str = VERSION
    libraries: dict[str, str] = Field(default_factory=_get_library_versions)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))


def describe_validation_error(error: ValidationError) -> str:
    """Return the location and the message of the first problem in `error`."""
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'its content'}: {problem['msg']}"


def compute_fingerprint(value: object) -> str:
    """Return a 20-digit hexadecimal hash of a JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
