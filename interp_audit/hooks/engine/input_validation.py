"""Validate runs against a model before the engine executes them."""

from collections.abc import Sequence

from interp_audit.errors import InputError
from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.interventions import REPLACEABLE_SITE_KINDS, Run


def validate_runs(network: BridgeAdapter, runs: Sequence[Run]) -> None:
    """Raise `InputError` if a run has a site, length, token id or position that is invalid."""
    cfg = network.cfg
    patches = [patch for run in runs for patch in run.replace]
    for site in {patch.site for patch in patches}:
        network.validate_site(site)
        if site.kind not in REPLACEABLE_SITE_KINDS:
            raise InputError(
                f"Only the site kinds {', '.join(REPLACEABLE_SITE_KINDS)} can be replaced, got "
                f"{site.kind!r}."
            )
    for tokens in {run.tokens for run in runs} | {patch.donor for patch in patches}:
        if not 0 < len(tokens) <= cfg.n_ctx:
            raise InputError(f"A run must have 1 to {cfg.n_ctx:,} tokens, got {len(tokens):,}.")
        if min(tokens) < 0 or max(tokens) >= cfg.d_vocab:
            raise InputError(f"Token ids must be between 0 and {cfg.d_vocab - 1}.")
    for run in runs:
        if not run.read:
            raise InputError("`read` must contain at least one position.")
        patch_positions = [patch.position for patch in run.replace]
        _validate_positions([*run.read, *patch_positions], len(run.tokens))
    for patch in patches:
        _validate_positions([patch.donor_position], len(patch.donor))


def _validate_positions(positions: Sequence[int], length: int) -> None:
    for position in positions:
        if not -length <= position < length:
            raise InputError(f"Position {position} is out of range for {length} tokens.")
