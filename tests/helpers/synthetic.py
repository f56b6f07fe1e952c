"""Synthetic parents: transformers models under known symmetries, independent of the package's."""

import copy
from functools import cache
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from interp_audit.data.sources import read_sentences
from tests.helpers.model_factory import FAMILIES, create_model, encode_text, wrap_model
from tests.helpers.reference_forward import compute_logits, get_blocks

ALIGNABLE_ARCHITECTURES = [architecture for architecture in FAMILIES if architecture != "gemma2"]
PROBE_TOKEN_IDS = encode_text("The ferry left at dawn, and the harbour went quiet again.")
SMALL_CALIBRATION = {"tokens": 2048, "context": 32}
_D_MODEL, _N_HEADS = 32, 4  # of `create_model`


def compute_log_probs(model):
    """Return the log-probabilities [tokens, d_vocab] of `model` on `PROBE_TOKEN_IDS`."""
    if isinstance(model, torch.nn.Module):
        return compute_logits(model, PROBE_TOKEN_IDS).detach().log_softmax(-1)
    return model(torch.tensor([PROBE_TOKEN_IDS]))[0].log_softmax(-1).cpu()


def compute_max_log_prob_difference(a, b):
    return (compute_log_probs(a) - compute_log_probs(b)).abs().max().item()


def load_exported_model(directory):
    """Load `directory` with transformers, and assert that no key is missing or unexpected."""
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        directory, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading_info.values())
    return model


@cache
def train_tiny_model(architecture, seed):
    """Train for 120 steps on the bundled sample, so that two seeds learn similar features."""
    config = create_model(architecture).config
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).eval()
    token_ids = [token for line in read_sentences("sample") for token in encode_text(line)]
    windows = torch.tensor(token_ids).unfold(0, 32, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=8e-3)
    for batch in windows[torch.randint(len(windows), (120, 16))]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


def create_random_parents(architecture):
    """Return two wrapped, untrained models with seeds 0 and 1."""
    return [wrap_model(create_model(architecture, seed)) for seed in (0, 1)]


def create_trained_parents(architecture):
    """Return two wrapped models from `train_tiny_model`, with seeds 0 and 1."""
    return [wrap_model(train_tiny_model(architecture, seed)) for seed in (0, 1)]


def perturb_weights(model, seed, noise_std=0.02):
    """Return a copy of `model` with Gaussian noise added, which simulates a fine-tune."""
    perturbed = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(seed)
    for weight in perturbed.parameters():
        weight += noise_std * torch.randn(weight.shape, generator=generator)
    return perturbed


class Linear(NamedTuple):
    weight: torch.Tensor  # [d_out, d_in]; for Q, K and V [heads, d_head, d_in]
    bias: torch.Tensor | None


class BlockViews(NamedTuple):
    norms: list[torch.nn.Module]
    qkv: list[Linear]
    o: Linear
    mlp_inputs: list[Linear]  # gate, if there is one, and up
    down: Linear


def get_block_views(model, block):
    """Return writable views of the weights of `block`, in one layout for all architectures."""
    if model.config.model_type == "gpt2":
        fused = block.attn.c_attn
        weights = fused.weight.T.unflatten(0, (3, _N_HEADS, -1))
        qkv = list(map(Linear, weights, fused.bias.view(3, _N_HEADS, -1)))
        modules = block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
        o, up, down = (Linear(module.weight.T, module.bias) for module in modules)
        return BlockViews([block.ln_1, block.ln_2], qkv, o, [up], down)
    mlp = block.mlp
    if model.config.model_type == "gpt_neox":
        fused = block.attention.query_key_value
        weights = fused.weight.unflatten(0, (_N_HEADS, 3, -1)).unbind(1)
        qkv = list(map(Linear, weights, fused.bias.view(_N_HEADS, 3, -1).unbind(1)))
        modules = block.attention.dense, mlp.dense_h_to_4h, mlp.dense_4h_to_h
    else:
        attention = block.self_attn
        head_shape = (-1, attention.head_dim)
        qkv = []
        for module in (attention.q_proj, attention.k_proj, attention.v_proj):
            bias = None if module.bias is None else module.bias.view(head_shape)
            qkv.append(Linear(module.weight.unflatten(0, head_shape), bias))
        modules = attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
    o, *mlp_inputs, down = (Linear(module.weight, module.bias) for module in modules)
    norms = [block.input_layernorm, block.post_attention_layernorm]
    return BlockViews(norms, qkv, o, mlp_inputs, down)


def _transform_in_place(tensors, transform):
    """Overwrite each of `tensors` that is not None with `transform` of it."""
    for tensor in tensors:
        if tensor is not None:
            tensor.copy_(transform(tensor.clone()))


def _permute_rows(tensors, permutation):
    _transform_in_place(tensors, lambda tensor: tensor[permutation])


def _multiply_heads(tensors, matrices):
    """Multiply each head of `tensors` [heads, d_head, ...] by its entry of `matrices`, in place."""
    _transform_in_place(tensors, lambda tensor: torch.einsum("hij,hj...->hi...", matrices, tensor))


def _get_embedding_weights(model):
    """Return the distinct token, position and output embedding matrices."""
    modules = [
        model.get_input_embeddings(),
        getattr(model.base_model, "wpe", None),
        model.get_output_embeddings(),
    ]
    return {module.weight for module in modules if module is not None}


def _get_final_norm(model):
    modules = dict(model.base_model.named_children())
    return next(modules[name] for name in ("ln_f", "final_layer_norm", "norm") if name in modules)


def _transform_residual_stream(model, matrix, include_norm_weights):
    """Change the basis of the residual stream by the orthogonal `matrix`, in place."""
    norms, reader_weights, writers = [_get_final_norm(model)], [*_get_embedding_weights(model)], []
    for block in get_blocks(model):
        views = get_block_views(model, block)
        norms += views.norms
        reader_weights += [reader.weight for reader in (*views.qkv, *views.mlp_inputs)]
        writers += [*views.o, *views.down]
    writers += [getattr(norm, "bias", None) for norm in norms]
    if include_norm_weights:
        writers += [norm.weight for norm in norms]
    _transform_in_place(reader_weights, lambda weight: weight @ matrix.T)
    _transform_in_place(writers, lambda tensor: matrix @ tensor)


def permute_model(model, seed=0):
    """Return a copy with its residual channels, neurons, KV heads and query heads permuted."""
    torch.manual_seed(seed)
    model = copy.deepcopy(model)
    permutation_matrix = torch.eye(_D_MODEL)[torch.randperm(_D_MODEL)]
    _transform_residual_stream(model, permutation_matrix, include_norm_weights=True)
    for block in get_blocks(model):
        _, (q, k, v), o, mlp_inputs, down = get_block_views(model, block)
        neurons = torch.randperm(down.weight.shape[1])
        for reader in mlp_inputs:
            _permute_rows(reader, neurons)
        _permute_rows([down.weight.T], neurons)
        kv_heads = torch.arange(len(k.weight)).roll(1)
        group_size = _N_HEADS // len(kv_heads)
        heads = torch.cat([index * group_size + torch.randperm(group_size) for index in kv_heads])
        _permute_rows([*k, *v], kv_heads)
        _permute_rows([*q, o.weight.T.unflatten(0, (_N_HEADS, -1))], heads)
    return model


def reset_norm_weights(model):
    """Return a copy with norm weights of 1, whose residual stream rotates without folding."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight") and "self_attn" not in name:
            weight.fill_(1)
    return model


def rotate_model(model, seed=0, within_heads=True):
    """Return `permute_model` with a rotated residual stream. The rotation fixes the ones vector.

    With `within_heads`, heads get random invertible transforms, and gated neurons random scales.
    """
    model = permute_model(model, seed)
    noise = torch.randn(_D_MODEL, _D_MODEL)
    centering = torch.eye(_D_MODEL) - 1 / _D_MODEL
    rotation = (centering @ (noise - noise.T) @ centering).double().matrix_exp().float()
    _transform_residual_stream(model, rotation, include_norm_weights=False)
    if not within_heads:
        return model
    for block in get_blocks(model):
        _, (q, k, v), o, mlp_inputs, down = get_block_views(model, block)
        n_kv_heads, d_head, _ = k.weight.shape
        group_size = _N_HEADS // n_kv_heads
        value = torch.stack([_sample_invertible_matrix(d_head) for _ in range(n_kv_heads)])
        query = torch.stack([_sample_query_matrix(model.config, d_head) for _ in range(n_kv_heads)])
        _multiply_heads(q, query.repeat_interleave(group_size, 0))
        _multiply_heads(k, query.inverse().mT)
        _multiply_heads(v, value)
        output_heads = o.weight.T.unflatten(0, (_N_HEADS, -1))
        _multiply_heads([output_heads], value.inverse().mT.repeat_interleave(group_size, 0))
        if len(mlp_inputs) == 2:
            d_mlp = down.weight.shape[1]
            scales = torch.randn(d_mlp).sign() * torch.randn(d_mlp).div(2).exp()
            mlp_inputs[1].weight.mul_(scales[:, None])
            down.weight.div_(scales)
    return model


def _sample_invertible_matrix(size):
    return torch.linalg.qr(torch.randn(size, size)).Q * torch.randn(size).div(3).exp()


def _sample_query_matrix(config, d_head):
    """Return a random matrix [d_head, d_head] that commutes with rotary embeddings and QK norms."""
    pair_count = {"gpt2": 0, "gpt_neox": d_head // 8}.get(config.model_type, d_head // 2)
    if config.model_type == "qwen3":
        return torch.randn(pair_count).sign().repeat(2).diag()
    factors = torch.polar(torch.randn(pair_count).div(3).exp(), 6 * torch.rand(pair_count))
    a, b = factors.real.diag(), factors.imag.diag()
    rotary = torch.cat([torch.cat([a, -b], 1), torch.cat([b, a], 1)])
    return torch.block_diag(rotary, _sample_invertible_matrix(d_head - 2 * pair_count))
