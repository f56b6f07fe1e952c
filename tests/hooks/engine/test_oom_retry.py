"""Recovery from out-of-memory errors, which are simulated on a CPU and real on a GPU."""

import gc
from contextlib import contextmanager
from itertools import count

import pytest
import torch

import interp_audit as ia
from interp_audit.data.sources import read_sentences
from interp_audit.hooks import block
from interp_audit.hooks.engine import core, lm_head
from interp_audit.hooks.engine.core import Engine
from interp_audit.hooks.engine.kv_cache import KVCacheDecoder
from interp_audit.hooks.engine.oom_retry import InsufficientMemoryError
from interp_audit.hooks.readouts import entropy
from interp_audit.inference.decoding import Sampler, generate_tokens
from interp_audit.inference.sampling import sample_sequences_from_model
from tests.helpers.model_factory import create_model, encode_text, wrap_model

TEXTS = read_sentences("sample")


def compute_log_probs(model):
    return model(TEXTS[0]).log_softmax(-1).flatten().tolist()


def create_merge_job(method, **options):
    def run_merge(a, b):
        options.update(calibration=TEXTS, tokens=2048, context=32)
        return compute_log_probs(ia.merge([a, b], method=method, **options))

    return run_merge


JOBS = {
    "patch": lambda a, b: [x for p in ia.patch(a, n=8).pairs for x in p.delta_k],
    "eval": lambda a, b: [row.nats for row in ia.eval(a, TEXTS[:40]).rows],
    "fit": lambda a, b: (
        ia.fit(a, TEXTS[:40], gates=96, steps=2).controller.dense().flatten().tolist()
    ),
    "generate": lambda a, b: generate_tokens(
        a.engine, [encode_text(text) for text in TEXTS[:30]], 3, lambda ids: False, Sampler()
    )[29],
    "repair": create_merge_job("average+repair"),
    "distill": create_merge_job("average+distill", steps=1),
}


@pytest.fixture(scope="module")
def parents():
    return [wrap_model(create_model("llama", seed)) for seed in (0, 1)]


@pytest.mark.parametrize("job", JOBS)
def test_oom_retry_gives_the_same_result(parents, job, monkeypatch):
    expected = JOBS[job](*parents)
    failed_calls = []

    def limit_row_count(module, name):
        original = getattr(module, name)

        def raise_oom_above_limit(x, *weights):
            if x.shape[:-1].numel() > 150:
                failed_calls.append(name)
                raise torch.OutOfMemoryError
            return original(x, *weights)

        monkeypatch.setattr(module, name, raise_oom_above_limit)

    limit_row_count(block, "linear")
    limit_row_count(lm_head, "apply_precise_linear")
    monkeypatch.setattr(gc, "collect", lambda: None)  # which takes most of the time here
    monkeypatch.setattr("interp_audit.merging.alignment.exactness._MAX_TOKEN_COUNT", 128)
    assert JOBS[job](*parents) == pytest.approx(expected, abs=2e-3) and failed_calls


def generate_seeded(model, prompt_count, progress_callback):
    sampler = Sampler(1, 0.95, torch.Generator().manual_seed(3))
    prompts = [encode_text(text) for text in TEXTS[:prompt_count]]
    return generate_tokens(
        model.engine, prompts, 12, lambda ids: ids[-1] % 9 == 0, sampler, progress_callback
    )


SEEDED_JOBS = {
    "one prompt": lambda model, progress_callback: generate_seeded(model, 1, progress_callback),
    "many prompts": lambda model, progress_callback: generate_seeded(model, 20, progress_callback),
    "rows": lambda model, progress_callback: sample_sequences_from_model(
        model.engine, 0, [1], (140, 6), 3, progress_callback
    ).tokens.tolist(),
}


@pytest.mark.parametrize("job", SEEDED_JOBS)
@pytest.mark.parametrize(
    ("owner", "method"), [(KVCacheDecoder, "compute_hidden_states"), (Engine, "_validate_finite")]
)
def test_oom_retry_changes_neither_seeded_samples_nor_progress(
    model, monkeypatch, job, owner, method
):
    """The decoder fails between two draws, and the engine inside `unembed`, after its readout."""
    expected_steps, steps, call_indices = [], [], count(1)
    expected = SEEDED_JOBS[job](model, expected_steps.append)
    original = getattr(owner, method)

    def raise_oom_on_third_call(*arguments):
        if next(call_indices) == 3:
            raise torch.OutOfMemoryError
        return original(*arguments)

    monkeypatch.setattr(owner, method, raise_oom_on_third_call)
    monkeypatch.setattr(gc, "collect", lambda: None)
    assert SEEDED_JOBS[job](model, steps.append) == expected
    assert next(call_indices) > 4 and sum(steps) == sum(expected_steps)


def test_persistent_oom_raises_input_error(model, monkeypatch):
    def raise_oom(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(lm_head, "apply_precise_linear", raise_oom)
    monkeypatch.setattr(gc, "collect", lambda: None)
    for job in (ia.patch, lambda model: ia.eval(model, TEXTS[:2])):
        with pytest.raises(InsufficientMemoryError, match="even with the smallest batches"):
            job(model)


def test_oom_error_splits_a_planned_batch(model, monkeypatch):
    tokens = encode_text("The ferry leaves the northern pier every morning.")
    runs = [ia.Run((*tokens[:length], length), read=(0, -1)) for length in range(1, 12)]
    expected = model.engine.read(runs, entropy)
    original = core.run_prefix_tree
    max_node_count = 20

    def raise_oom_above_limit(network, tree, sites):
        if len(tree) > max_node_count:
            raise torch.OutOfMemoryError
        return original(network, tree, sites)

    monkeypatch.setattr(core, "run_prefix_tree", raise_oom_above_limit)
    monkeypatch.setattr(gc, "collect", lambda: None)
    assert len(list(model.engine.stream(runs))) > 1
    torch.testing.assert_close(model.engine.read(runs, entropy), expected, atol=2e-4, rtol=0)
    max_node_count = 5
    with pytest.raises(InsufficientMemoryError, match="on one text of 6 tokens"):
        model.engine.read(runs, entropy)


@contextmanager
def limit_gpu_memory(mib):
    """Limit this process's allocator. The reported free memory does not reflect the limit."""
    gc.collect()
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + mib * 2**20
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("job", ["patch", "eval", "fit", "generate"])
def test_oom_retry_on_a_memory_limited_gpu(job):
    wide = create_model("llama", intermediate_size=2**16, vocab_size=2**16)
    model = wrap_model(wide, device="cuda")
    expected, initial_oom_count = JOBS[job](model, None), torch.cuda.memory_stats()["num_ooms"]
    with limit_gpu_memory(300):
        assert JOBS[job](model, None) == pytest.approx(expected, abs=5e-3)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_oom_count
