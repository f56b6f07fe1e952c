"""The cases of `fit`, `compose` and `inspect`."""

from functools import partial
from pathlib import Path

import torch

import interp_audit as ia
from benchmarks.case import Case, Peer
from benchmarks.inputs import RANDOM_LLAMA, Inputs
from benchmarks.processes import Timing
from benchmarks.recipes import RECIPES
from benchmarks.startup import create_torch_import_peer
from benchmarks.values import discard_result, extract_log_gates
from interp_audit.controllers.model_signature import ModelSignature
from interp_audit.data.sources import read_rows
from interp_audit.inference.sequences import tokenize_examples

_MAX_LOG_GATE = 0.05
_TRAIN_ROW_COUNT = 256
_TEST_ROW_COUNT = 100


def create_fit_case(
    inputs: Inputs, model: str, gate_count: int, recipe: str = "tuned", data: str = "gsm8k"
) -> Case:
    """Compare `fit` with a plain training loop on the same rows, with no extra validation rows."""
    options, peer_model, tokenizer = inputs.prepare_model(model)
    source = inputs.get_data_source(data)
    rows = read_rows(source, "train", _TRAIN_ROW_COUNT)[0]
    examples = [
        (sequence.ids, sequence.target_start) for sequence in tokenize_examples(rows, tokenizer)
    ]

    def compare_test_losses(*timings: Timing) -> str:
        hooked_model = ia.HookedTransformer.from_pretrained(**options)
        signature = ModelSignature.from_model(hooked_model)
        losses = []
        for timing in timings:
            log_gates = torch.from_numpy(timing.values)
            flat_indices = log_gates.nonzero()[:, 0]
            controller = ia.Controller.from_log_gates(
                signature, flat_indices, log_gates[flat_indices], _MAX_LOG_GATE
            )
            result = ia.eval(hooked_model, source, n=_TEST_ROW_COUNT, controller=controller)
            losses.append(result.nats_per_token)
        return f"test loss {losses[0]:.3f} against {losses[1]:.3f}"

    peer = Peer(
        f"{recipe} recipe",
        peer_model.create_job(RECIPES[recipe].fit_log_gates, examples, gate_count, _MAX_LOG_GATE),
        target_speedup=15 if recipe == "baseline" else 2,
        compare=compare_test_losses,
    )
    return Case(
        description=f"{model}, {data}, {gate_count:,} gates",
        command="fit",
        extract_values=extract_log_gates,
        options=options | {"train": inputs.write_rows(f"train-{data}", rows), "gates": gate_count},
        command_options=inputs.get_output_options("fitted.pt"),
        peers=[peer],
    )


def _write_random_controllers(inputs: Inputs, count: int, gate_count: int) -> list[str]:
    """Return the paths of `count` random controllers for a model of Llama-3.2-3B's shape."""

    def write_controller(path: Path) -> None:
        signature = ModelSignature(layer_path="model.layers", n_layers=28, hidden_size=3072)
        flat_indices = torch.randperm(signature.n_layers * signature.hidden_size)[:gate_count]
        log_gates = _MAX_LOG_GATE * torch.randn(gate_count)
        ia.Controller.from_log_gates(signature, flat_indices, log_gates, _MAX_LOG_GATE).save(path)

    torch.manual_seed(0)
    return [
        inputs.create_cached(f"random-{gate_count}-{index}.pt", write_controller)
        for index in range(count)
    ]


def create_file_case(inputs: Inputs, command: str, count: int, gate_count: int) -> Case:
    """Time `compose` or `inspect` on `count` controller files, without a model."""
    return Case(
        description=f"{count} controllers of {gate_count:,} gates",
        command=command,
        extract_values=discard_result,
        arguments=_write_random_controllers(inputs, count, gate_count),
        options=inputs.get_output_options("composed.pt") if command == "compose" else {},
        peers=[create_torch_import_peer(target_speedup=1 / 1.5)],
    )


CASES = {
    "fit-small": partial(create_fit_case, model="pythia-14m", gate_count=512, recipe="baseline"),
    "fit-large": partial(create_fit_case, model="pythia-70m", gate_count=1024),
    "gpu-fit": partial(create_fit_case, model=RANDOM_LLAMA, gate_count=5000),
    "compose-small": partial(create_file_case, command="compose", count=2, gate_count=5000),
    "compose-large": partial(create_file_case, command="compose", count=8, gate_count=50_000),
    "inspect-small": partial(create_file_case, command="inspect", count=2, gate_count=5000),
    "inspect-large": partial(create_file_case, command="inspect", count=8, gate_count=50_000),
}
