"""Write and read controller files without using the package."""

import torch

from tests.helpers.model_factory import LAYERS

HIDDEN_SIZE = 32


def write_controller_file(path, gates, bound=0.05, **fields):
    """Write `gates`, {(layer, channel): log-gate}, in ntkmirror's format, and return `path`.

    `fields` override the stored keys; a value of `...` omits its key.
    """
    content = {
        "layer_path": "model.layers",
        "n_layers": LAYERS,
        "hidden_size": HIDDEN_SIZE,
        "layer_indices": torch.tensor([layer for layer, _ in gates]),
        "channel_indices": torch.tensor([channel for _, channel in gates]),
        "raw": (torch.tensor(list(gates.values())) / bound).atanh(),
        "max_log_gate": bound,
    }
    torch.save({key: value for key, value in (content | fields).items() if value is not ...}, path)
    return path


def read_dense_gates(path):
    """Return the log-gates of a controller file as a tensor of shape [layer, channel]."""
    content = torch.load(path, weights_only=True)
    dense = torch.zeros(content["n_layers"], content["hidden_size"])
    log_gates = content["max_log_gate"] * content["raw"].tanh()
    return dense.index_put_((content["layer_indices"], content["channel_indices"]), log_gates)


def create_random_gates(seed, count=40, bound=0.5):
    """Return `count` random gates within ±`bound`, as {(layer, channel): log-gate}."""
    generator = torch.Generator().manual_seed(seed)
    flat_indices = torch.randperm(LAYERS * HIDDEN_SIZE, generator=generator)[:count].tolist()
    log_gates = (0.98 * bound * (2 * torch.rand(count, generator=generator) - 1)).tolist()
    return {
        divmod(index, HIDDEN_SIZE): log_gate
        for index, log_gate in zip(flat_indices, log_gates, strict=True)
    }
