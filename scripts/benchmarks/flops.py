"""The floating-point operations that a job needs, and this device's peak rate of them."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from interp_audit.hooks.engine.prefix_tree import PrefixTree
from interp_audit.hooks.interventions import Run
from interp_audit.models.loading import create_meta_model, load_config
from interp_audit.models.resolution import resolve_checkpoint


def measure_matmul_flop_rate() -> float:
    """Return the FLOP/s of large matrix products, measured for one second per kernel.

    On a GPU they are in bfloat16. On a CPU they are in float32, by the faster of MKL and oneDNN.
    """
    kernels = [torch.nn.functional.linear]
    matrix = torch.randn(1536, 1536)
    if torch.cuda.is_available():
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    elif torch.backends.mkldnn.is_available():
        onednn_linear = torch.ops.mkldnn._linear_pointwise
        kernels.append(partial(onednn_linear, B=None, attr="none", scalars=[], algorithm=""))

    def measure_kernel(kernel: Callable[..., torch.Tensor]) -> float:
        kernel(matrix, matrix)[0, 0].item()  # warm-up; `item` waits for the GPU
        call_count = 0
        start = time.perf_counter()
        while (seconds := time.perf_counter() - start) < 1:
            kernel(matrix, matrix)[0, 0].item()
            call_count += 1
        return 2 * len(matrix) ** 3 * call_count / seconds

    return max(map(measure_kernel, kernels))


def count_flops(model: str, runs: Sequence[Run]) -> float:
    """Return the minimum FLOPs of the matrix products of `runs`.

    Each distinct hidden state is computed once, and no masked attention score is computed.
    In the last block, tokens whose logits are not read need only their keys and values.
    """
    checkpoint = resolve_checkpoint(model)
    config = load_config(checkpoint)
    blocks = create_meta_model(config, model).get_submodule(checkpoint.architecture.layer_path)
    n_layers = len(blocks)
    d_model = config.hidden_size
    n_heads = config.num_attention_heads
    heads_per_kv_head = n_heads // getattr(config, "num_key_value_heads", n_heads)
    weight_count = sum(weight.numel() for weight in blocks[0].parameters() if weight.ndim == 2)
    tree = PrefixTree(runs)
    # Multiply-accumulates (MACs) of one block, for each node of the tree.
    block_macs = weight_count + 2.0 * d_model * (tree.position + 1)
    earlier_layer_macs = sum(
        block_macs[tree.first_active_layer <= layer].sum() for layer in range(n_layers - 1)
    )
    read_nodes = np.unique(tree.read_nodes)
    read_macs = (block_macs[read_nodes] + config.vocab_size * d_model).sum()
    unread_count = (tree.first_active_layer < n_layers).sum() - len(read_nodes)
    unread_macs = unread_count * 2 * d_model**2 / heads_per_kv_head
    return 2 * (earlier_layer_macs + read_macs + unread_macs)
