"""Identify the model that a controller was fitted on, and check other models against it."""

import re
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from interp_audit.errors import InputError
from interp_audit.models.aliases import HUB_ID_PATTERN, MODEL_ALIASES
from interp_audit.models.weight_signature import SIGNATURE_WIDTH, are_signatures_close
from interp_audit.records import Record

if TYPE_CHECKING:
    from interp_audit.hooks.model import HookedTransformer

MAX_LAYERS = 256
MAX_HIDDEN_SIZE = 32_768
_MAX_MATRIX_COUNT = 8 * MAX_LAYERS
_COMMIT_HASH_PATTERN = re.compile("[0-9a-f]{7,40}")

_WeightSignature = Annotated[
    list[Annotated[list[float], Field(min_length=SIGNATURE_WIDTH, max_length=SIGNATURE_WIDTH)]],
    Field(min_length=1, max_length=_MAX_MATRIX_COUNT),
]


class ModelMismatchError(InputError):
    """A controller was fitted on a model with a different shape or different weights."""


class ModelSignature(Record):
    """The shape and identity of a model. The field names are keys of the controller file."""

    layer_path: str = Field(min_length=1)
    n_layers: int = Field(gt=0, le=MAX_LAYERS)
    hidden_size: int = Field(gt=0, le=MAX_HIDDEN_SIZE)
    hook_site: Literal["layer_output", "layer_input"] = "layer_output"
    model_name: str | None = None
    model_revision: str | None = None
    # Files from other tools have neither `branch` nor `weight_sample`.
    branch: str | None = None  # the requested revision; `model_revision` is its commit hash
    weight_sample: _WeightSignature | None = None

    @classmethod
    def from_model(cls, model: HookedTransformer) -> ModelSignature:
        """Return the signature of `model`. Only a hub model has its name and revision recorded."""
        info = model.info
        is_hub_model = HUB_ID_PATTERN.fullmatch(info.source) is not None
        requested_revision = model.name.partition("@")[2] or "main"
        return cls(
            layer_path=model.network.architecture.layer_path,
            n_layers=model.cfg.n_layers,
            hidden_size=model.cfg.d_model,
            model_name=info.source if is_hub_model else None,
            model_revision=info.revision if is_hub_model else None,
            branch=requested_revision if is_hub_model else None,
            weight_sample=model.compute_weight_signature(),
        )

    def format_shape(self) -> str:
        return f"{self.n_layers} layers of hidden size {self.hidden_size} at {self.layer_path}"

    def has_same_weights(self, other: ModelSignature) -> bool | None:
        """Compare weight samples, or else hub ids and revisions. Return None if inconclusive."""
        if self.weight_sample and other.weight_sample:
            return are_signatures_close(self.weight_sample, other.weight_sample)
        repositories = {self._get_repository_name(), other._get_repository_name()}
        if None in repositories:
            return None
        if len(repositories) > 1:
            return False
        revision, other_revision = self._get_requested_revision(), other._get_requested_revision()
        shared_revisions = {revision, self.model_revision} & {other_revision, other.model_revision}
        if shared_revisions - {None}:
            return True
        if any(map(_COMMIT_HASH_PATTERN.fullmatch, (revision, other_revision))):
            return None  # two commits may differ only in a README
        return False

    def validate_compatible(
        self, other: ModelSignature, names: tuple[str, str], allow_mismatch: bool
    ) -> list[str]:
        """Raise if the shapes differ or, without `allow_mismatch`, the weights. Return any notes.

        `names` identify the owners of `self` and `other` in the messages.
        """
        subject = f"{self._format_label(names[0])} and {other._format_label(names[1])}"
        shape, other_shape = self.format_shape(), other.format_shape()
        if shape != other_shape:
            raise ModelMismatchError(
                f"{subject} have different shapes: {shape}, and {other_shape}. "
                "A controller works only on the model that it was fitted on."
            )
        has_same_weights = self.has_same_weights(other)
        if has_same_weights is None:
            return [f"{subject} have the same shape, but their weights cannot be compared."]
        if has_same_weights:
            return []
        if not allow_mismatch:
            raise ModelMismatchError(
                f"{subject} belong to models with the same shape but different weights. A "
                "controller works only on the model that it was fitted on. Pass "
                "`allow_mismatch=True` to continue anyway."
            )
        return [f"{subject} belong to models with different weights."]

    def _format_label(self, name: str) -> str:
        """Return `name`, followed by `model_name` if that is known and differs."""
        if self.model_name and self.model_name != name:
            return f"{name} ({self.model_name})"
        return name

    def _get_requested_revision(self) -> str:
        return self.branch or self.model_revision or "main"

    def _get_repository_name(self) -> str | None:
        """Return the hub id without its owner, since mirrors keep the name; None if it is no id."""
        model_name = self.model_name or ""
        hub_id = MODEL_ALIASES.get(model_name.lower(), model_name)
        return hub_id.lower().partition("/")[2] if HUB_ID_PATTERN.fullmatch(hub_id) else None
