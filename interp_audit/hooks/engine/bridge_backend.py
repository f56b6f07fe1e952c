"""Run one sequence at a time through the bridge, for models with user hooks or replaced modules.

A hook may depend on positions, as in `x[:, -1] += v`, so it must receive exactly the tensors of
`model(tokens)`. Runs share no computation here, which is far slower than the prefix tree.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.engine.prefix_tree import IntArray
from interp_audit.hooks.interventions import Replace, Run, Site


def run_through_bridge(
    network: BridgeAdapter, runs: Sequence[Run], sites: Sequence[Site]
) -> tuple[dict[Site, Tensor], IntArray]:
    """Return each site's activations as [reads, channels], and a distinct node for each read."""
    results = [_run_sequence(network, run, sites) for run in runs]
    captured = {site: torch.cat([result[site] for result in results]) for site in sites}
    return captured, np.arange(len(captured[sites[0]]))


def _run_sequence(network: BridgeAdapter, run: Run, sites: Sequence[Site]) -> dict[Site, Tensor]:
    """Run the source prompts of `run` and then `run` itself, and return the captured sites."""
    captured: dict[Site, Tensor] = {}

    def apply_patch(
        patch: Replace, donor_activation: Tensor, module: Any, inputs: Any, output: Tensor
    ) -> Tensor:
        patched = output.clone()
        patched[:, patch.position, network.get_channel_slice(patch.site)] = donor_activation
        return patched

    def capture_site(site: Site, module: Any, inputs: Any, output: Tensor) -> None:
        captured[site] = output[0, list(run.read), network.get_channel_slice(site)]

    hooks: list[tuple[Site, Any]] = []
    for patch in run.replace:
        donor_run = Run(patch.donor, read=(patch.donor_position,))
        donor_activation = _run_sequence(network, donor_run, [patch.site])[patch.site]
        hooks.append((patch.site, partial(apply_patch, patch, donor_activation)))
    hooks += [(site, partial(capture_site, site)) for site in sites]
    with ExitStack() as stack:
        for site, hook in hooks:
            stack.enter_context(network.attach_site_hook(site, hook))
        network.bridge(torch.tensor([run.tokens], device=network.embedding.device), use_cache=False)
    return captured
