"""Immutable descriptions of the engine's input: runs, sites, and interventions at sites."""

from dataclasses import dataclass, field

import torch

from interp_audit.errors import InputError
from interp_audit.models.dtypes import get_compute_dtype
from interp_audit.validation import validate_choice

Tokens = tuple[int, ...]

# The hook point of each site kind within a block. Each has one vector per token.
SITE_HOOKS = {
    "resid": "hook_resid_post",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "head": "attn.hook_z",
    "resid_pre": "hook_resid_pre",
    "attn_in": "ln1.hook_out",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "mlp_in": "ln2.hook_out",
    "mlp_pre": "mlp.hook_pre",
    "mlp_post": "mlp.hook_post",
}
# A patch at one of these affects later tokens only from the next block on.
REPLACEABLE_SITE_KINDS = ("resid", "attn", "mlp", "head")


@dataclass(frozen=True, slots=True)
class Site:
    """Identifies an activation in one block.

    Args:
        kind: `resid_pre` or `resid` (the residual stream before or after the block), `attn_in` or
            `mlp_in` (a sublayer's normalized input), `attn` or `mlp` (a sublayer's output), `q`,
            `k` or `v` (the attention projections), `head` (head outputs, before the output
            projection), or `mlp_pre` or `mlp_post` (neurons before or after the nonlinearity).
        layer: Index of the block, from 0.
        head: For the kind `head`, the index of one head. None selects all heads, concatenated.
    """

    kind: str
    layer: int
    head: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", validate_choice("site", self.kind, SITE_HOOKS))
        if self.head is not None and self.kind != "head":
            raise InputError(f"`head` requires the site kind 'head', got {self.kind!r}.")

    @property
    def hook_name(self) -> str:
        """The name of the site's TransformerLens hook point."""
        return f"blocks.{self.layer}.{SITE_HOOKS[self.kind]}"


@dataclass(frozen=True, slots=True)
class Capture:
    """Asks `Engine.stream` to return a site's activations at every read position.

    Args:
        site: The site to capture.
    """

    site: Site


@dataclass(frozen=True, slots=True)
class Replace:
    """An activation patch: overwrite one activation with its value on a source prompt.

    Args:
        site: The site to patch. Its kind must be `resid`, `attn`, `mlp` or `head`.
        position: The position to patch in the run. Negative values count from the end.
        donor: Token ids of the source prompt, which is run without patches.
        donor_position: The position in `donor` whose activation is copied. Negative values count
            from the end.
    """

    site: Site
    position: int
    donor: Tokens
    donor_position: int

    def __post_init__(self) -> None:
        if type(self.donor) is not tuple:
            object.__setattr__(self, "donor", tuple(map(int, self.donor)))

    @property
    def donor_length(self) -> int:
        """The length of the prefix of `donor` that ends at `donor_position`."""
        return self.donor_position % len(self.donor) + 1


@dataclass(frozen=True, eq=False)
class Scale:
    """Multiplies a site's channels by `exp(log_gates)` at every position.

    Attach it with `HookedTransformer.attached`.

    Args:
        site: The site to scale. Its `head` must be None.
        log_gates: One log-gate per channel. Gradients reach this tensor if it requires them.
        label: The name under which `attachments` lists it and results record it.
    """

    site: Site
    log_gates: torch.Tensor = field(repr=False)
    label: str = "Scale"

    def __call__(
        self, module: torch.nn.Module, inputs: object, activations: torch.Tensor
    ) -> torch.Tensor:
        """Return the scaled `activations`. This is the signature of a PyTorch forward hook."""
        # In half precision, exp of a small log-gate would round to 1.
        log_gates = self.log_gates.to(activations.device, get_compute_dtype(activations.dtype))
        return (activations * log_gates.exp()).to(activations.dtype)


@dataclass(frozen=True, slots=True)
class Run:
    """One forward pass for the engine to execute.

    Args:
        tokens: The token ids, including any start token.
        read: The positions whose results are returned. Negative values count from the end.
        replace: The activation patches to apply, all in the same pass.
    """

    tokens: Tokens
    read: tuple[int, ...] = (-1,)
    replace: tuple[Replace, ...] = ()

    def __post_init__(self) -> None:
        if type(self.tokens) is not tuple:
            object.__setattr__(self, "tokens", tuple(map(int, self.tokens)))
