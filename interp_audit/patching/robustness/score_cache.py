"""A disk cache of each model's scores, so that a rerun scores only new models.

An entry contains only numbers, never the user's text. It can always be recomputed, so a failure
to read or write it is not an error.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import platformdirs
from pydantic import ValidationError

from interp_audit.data.sources import Pair
from interp_audit.errors import InputError
from interp_audit.files import StrPath, write_files
from interp_audit.models.devices import DeviceConfig, format_dtype
from interp_audit.models.resolution import Checkpoint
from interp_audit.patching.robustness.scores import RobustnessScores
from interp_audit.records import compute_fingerprint
from interp_audit.version import VERSION

_CACHE_VERSION = 3  # increment it with any change to how scores are computed or stored


@dataclass(frozen=True)
class CacheSettings:
    directory: Path
    is_writable: bool

    @classmethod
    def from_argument(cls, cache: bool | StrPath, writes_output: bool) -> CacheSettings | None:
        """Parse the `cache` argument: a directory, True for the default one, or False for None.

        The default directory is written to only by a call that also `writes_output`.
        """
        if not isinstance(cache, bool):
            return cls(Path(cache).expanduser(), is_writable=True)
        if not cache:
            return None
        default = os.environ.get("INTERP_AUDIT_CACHE") or platformdirs.user_cache_dir(
            "interp-audit"
        )
        return cls(Path(default), is_writable=writes_output)


@dataclass(frozen=True)
class CacheEntry:
    path: Path

    @classmethod
    def from_checkpoint(
        cls,
        directory: Path,
        checkpoint: Checkpoint,
        device_config: DeviceConfig,
        pairs: Sequence[Pair],
    ) -> CacheEntry:
        """Return the entry in `directory` whose file name hashes all that the scores depend on."""
        device_map = device_config.device_map
        if isinstance(device_map, dict):
            device_map = {module: str(device) for module, device in device_map.items()}
        key = [
            [_CACHE_VERSION, VERSION, metadata.version("transformers")],
            [checkpoint.source, checkpoint.revision],
            [format_dtype(device_config.dtype), list(map(str, device_config.devices)), device_map],
            [(pair.original, pair.modified) for pair in pairs],
        ]
        return cls(directory / f"scores-{compute_fingerprint(key)}.json")

    def read(self) -> RobustnessScores | None:
        """Return the cached scores, or None if the file is missing or invalid."""
        try:
            return RobustnessScores.model_validate_json(self.path.read_bytes())
        except OSError, ValidationError:
            return None

    def write(self, scores: RobustnessScores) -> bool:
        """Store `scores`, and return whether that succeeded."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_files(self.path.parent, {self.path.name: scores.model_dump_json()})
        except OSError, InputError:
            return False
        return True
