"""Reference implementations that use only plain transformers and PyTorch hooks."""

from contextlib import ExitStack

import torch

from tests.helpers.model_factory import HEADS


def compute_entropy(logits):
    return torch.distributions.Categorical(logits=logits.double()).entropy()


def get_blocks(model):
    return model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers


def register_site_hook(model, kind, layer, edit):
    """Apply `edit` to the module output (for heads, the module input) that is the site."""
    block, family = get_blocks(model)[layer], model.config.model_type
    attention = getattr(block, {"gpt2": "attn", "gpt_neox": "attention"}.get(family, "self_attn"))
    if kind == "head":
        out = getattr(attention, {"gpt2": "c_proj", "gpt_neox": "dense"}.get(family, "o_proj"))
        return out.register_forward_pre_hook(lambda module, inputs: (edit(inputs[0]),))
    modules = {"resid": block, "attn": attention, "mlp": block.mlp}
    if family == "gemma2":
        modules |= {"attn": block.post_attention_layernorm, "mlp": block.post_feedforward_layernorm}

    def apply_edit(module, inputs, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    return modules[kind].register_forward_hook(apply_edit)


def compute_logits(model, tokens, edits=()):
    """Return logits [position, vocabulary] under `(kind, layer, function)` edits."""
    with ExitStack() as stack:
        for edit in edits:
            stack.enter_context(register_site_hook(model, *edit))
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def capture_activation(model, tokens, kind, layer, edits=()):
    captured = []
    compute_logits(model, tokens, [*edits, (kind, layer, lambda x: captured.append(x[0]) or x)])
    return captured[0]


def create_patch_edit(model, kind, layer, head, position, donor, donor_position, edits=()):
    source_activation = capture_activation(model, donor, kind, layer, edits)[donor_position]
    part = (
        slice(None) if head is None else torch.arange(len(source_activation)).view(HEADS, -1)[head]
    )

    def patch(x):
        x = x.clone()
        x[0, position, part] = source_activation[part]
        return x

    return kind, layer, patch


def compute_delta_k(model, original, donor, kind, layer, head, position, edits=()):
    """Return one patch's ΔK, by three passes. `position` counts from the end."""
    patch = create_patch_edit(model, kind, layer, head, position, donor, position, edits)
    before, after = (compute_logits(model, original, e)[-1] for e in (edits, [*edits, patch]))
    return (compute_entropy(before) - compute_entropy(after)).item()


def create_gate_edits(log_gates):
    """Convert log-gates [layer, channel] to edits for `compute_logits`."""
    return [("resid", i, lambda x, s=s: x * s.exp().to(x)) for i, s in enumerate(log_gates)]


def compute_nll(model, tokens, first=1, edits=()):
    """Return the negative log-likelihood of `tokens` from index `first` on."""
    log_probs = compute_logits(model, tokens, edits).double().log_softmax(-1)
    total = -log_probs[range(first - 1, len(tokens) - 1), tokens[first:]].sum()
    return total if total.requires_grad else total.item()
