"""Tables that describe a model: its hook points, its attached hooks, and the logit lens."""

from typing import Any

import torch

from interp_audit.hooks.bridge_adapter import BridgeAdapter, find_user_hooks
from interp_audit.hooks.compatibility import get_forward_hooks, is_hook_point_wrapper
from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.interventions import Capture, Run, Scale, Site
from interp_audit.hooks.readouts import entropy
from interp_audit.hooks.user_hooks import Selector, get_function_name, select_hook_names
from interp_audit.models.tokenizer import Tokenizer
from interp_audit.tables import Row, Table


def tabulate_hook_points(network: BridgeAdapter, selector: Selector) -> Table:
    """List the name, shape and attached hooks of each matching hook point, in execution order."""
    names = select_hook_names(network, selector)
    # An axis whose size changes with the input's length is a position axis.
    short_shapes = _measure_shapes(network, names, token_count=2)
    long_shapes = _measure_shapes(network, names, token_count=3)
    rows = []
    for name in short_shapes:
        sizes = zip(short_shapes[name][1:], long_shapes[name][1:], strict=True)
        axes = ["batch", *(str(short) if short == long else "pos" for short, long in sizes)]
        rows.append(
            {
                "name": name,
                "shape": f"[{', '.join(axes)}]",
                "attached": ", ".join(_list_hook_labels(network.hook_points[name])),
            }
        )
    return Table(f"Hook points of {network.name}", rows)


def tabulate_attachments(network: BridgeAdapter) -> Table:
    """List each `Scale` and user hook, with the name of its hook point."""
    rows = [
        {"name": name, "attached": label}
        for name in select_hook_names(network, "*")
        for label in _list_hook_labels(network.hook_points[name])
    ]
    rows += [
        {"name": "a module", "attached": get_function_name(hook)}
        for hook in find_user_hooks(network.modules)
        if not is_hook_point_wrapper(hook)
    ]
    return Table(f"Attached to {network.name}" if rows else "Nothing is attached", rows)


def describe_attachments(network: BridgeAdapter) -> list[str]:
    """Return one string "hook names: label" for each distinct label of an attached hook."""
    names_by_label: dict[str, list[str]] = {}
    for row in tabulate_attachments(network):
        names_by_label.setdefault(row["attached"], []).append(row["name"])
    return [f"{_format_hook_names(names)}: {label}" for label, names in names_by_label.items()]


def _format_hook_names(names: list[str]) -> str:
    """Join `names`, abbreviating those that differ only by layer as `blocks.{0,2}.hook_mlp_out`."""
    split_names = [name.split(".", 2) for name in names]
    without_layers = {(parts[0], *parts[2:]) for parts in split_names}
    if len(names) == 1 or len(without_layers) > 1 or len(split_names[0]) < 3:
        return ", ".join(names)
    layers = ",".join(parts[1] for parts in split_names)
    return f"blocks.{{{layers}}}.{split_names[0][2]}"


def compute_logit_lens(
    engine: Engine, tokenizer: Tokenizer, text: str, position: int, top_k: int
) -> Table:
    """Unembed each block's output at `position`, and list its entropy and `top_k` tokens."""
    [tokenized] = tokenizer.encode([text])
    sites = [Site("resid", layer) for layer in range(engine.network.cfg.n_layers)]
    [batch] = engine.stream([Run(tokenized.ids, (position,))], [Capture(site) for site in sites])
    device = batch.captured[engine.final].device
    residuals = torch.cat([batch.captured[site].to(device) for site in sites])
    rows: list[Row] = []
    for layer, log_probs in enumerate(engine.unembed(residuals, lambda log_probs: log_probs)):
        row: Row = {"layer": layer, "entropy": entropy(log_probs).item()}
        probabilities, token_ids = log_probs.exp().topk(top_k)
        predictions = zip(token_ids.tolist(), probabilities.tolist(), strict=True)
        for rank, (token_id, probability) in enumerate(predictions, start=1):
            row[f"top {rank}"] = f"{tokenizer.backend.decode([token_id])!r} {probability:.0%}"
        rows.append(row)
    return Table(f"Logit lens after {tokenized.get_token_text(0, position)!r}", rows)


def _list_hook_labels(hook_point: Any) -> list[str]:
    """Return a label for each `Scale`, forward hook and backward hook on `hook_point`."""
    pytorch_hooks = get_forward_hooks(hook_point).values()
    labels = [hook.label for hook in pytorch_hooks if isinstance(hook, Scale)]
    labels += [repr(handle.user_hook) for handle in hook_point.fwd_hooks]
    labels += [f"{handle.user_hook!r} (backward)" for handle in hook_point.bwd_hooks]
    return labels


def _measure_shapes(
    network: BridgeAdapter, names: list[str], token_count: int
) -> dict[str, torch.Size]:
    """Return the activation shapes at `names`, from a forward pass with user hooks suspended."""
    tokens = torch.zeros(1, token_count, dtype=torch.long, device=network.embedding.device)
    with network.suspend_hooks(), torch.no_grad():
        _, cache = network.bridge.run_with_cache(tokens, names_filter=names)
    requested = set(names)
    return {name: activation.shape for name, activation in cache.items() if name in requested}
