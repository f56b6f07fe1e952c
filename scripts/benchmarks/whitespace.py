"""The cases of `patch` and `robustness`."""

from functools import partial
from itertools import batched
from typing import Any

from benchmarks import peers
from benchmarks.case import Case, Peer
from benchmarks.flops import count_flops
from benchmarks.inputs import RANDOM_LLAMA, Inputs
from benchmarks.values import extract_delta_k, extract_k_values
from interp_audit.data.sources import read_sentences
from interp_audit.formatting import format_count
from interp_audit.hooks.interventions import Replace, Run, Site
from interp_audit.patching.perturbations import draw_pairs
from interp_audit.patching.robustness.scores import MAX_WORD_DISTANCE
from interp_audit.patching.token_alignment import align_pairs

_SEED = 7  # differs from the seeds of the studies


def _write_pairs(inputs: Inputs, n: int, sentences_per_text: int = 1) -> tuple[list[Any], str]:
    """Draw `n` whitespace pairs from WikiText. Return them and the path of their JSON file."""
    sentences = read_sentences(inputs.get_data_source("wikitext"))
    texts = [" ".join(group) for group in batched(sentences, sentences_per_text, strict=False)]
    pairs = draw_pairs(texts, ["merge"], n, _SEED)
    return pairs, inputs.write_rows(f"pairs-{n}-{sentences_per_text}", pairs)


def create_patch_case(inputs: Inputs, model: str, n: int, transformer_lens_n: int) -> Case:
    """Compare `patch` at every position of `n` pairs with nnsight and TransformerLens.

    TransformerLens runs the first `transformer_lens_n` pairs, extrapolated by the patch count.
    """
    options, peer_model, tokenizer = inputs.prepare_model(model)
    pairs, pairs_path = _write_pairs(inputs, n)
    tokenized_pairs = [
        (pair.original.ids, pair.modified.ids, list(pair.get_patch_positions("each")))
        for pair in align_pairs(pairs, tokenizer)
    ]
    n_layers = peer_model.load_config().num_hidden_layers
    runs = [
        Run(original, replace=(Replace(Site("resid", layer), position, modified, position),))
        for original, modified, positions in tokenized_pairs
        for position in positions
        # After the last layer, only a patch at the last position can change the output.
        for layer in range(n_layers if position == -1 else n_layers - 1)
    ]
    position_counts = [len(positions) for _, _, positions in tokenized_pairs]
    nnsight_peer = Peer(
        "nnsight",
        peer_model.create_job(
            peers.patch_with_nnsight, tokenized_pairs, wrap=peers.wrap_with_nnsight
        ),
        target_speedup=3,
    )
    transformer_lens_peer = Peer(
        "TransformerLens",
        peer_model.create_job(
            peers.patch_with_transformer_lens,
            tokenized_pairs[:transformer_lens_n],
            wrap=peers.wrap_with_transformer_lens,
        ),
        target_speedup=100 if model == RANDOM_LLAMA else 12,
        time_scale=sum(position_counts) / sum(position_counts[:transformer_lens_n]),
    )
    patch_count = n_layers * sum(position_counts)
    return Case(
        description=f"{model}, {format_count(n, 'pair')}, {patch_count:,} patches",
        command="patch",
        extract_values=extract_delta_k,
        options=options | {"pairs": pairs_path, "positions": "each", "controls": 0},
        command_options=inputs.get_output_options("run"),
        peers=[nnsight_peer, transformer_lens_peer],
        flop_count=count_flops(peer_model.directory, runs),
    )


def create_robustness_case(inputs: Inputs, model: str, n: int, sentences_per_text: int = 1) -> Case:
    """Compare `robustness` with batched transformers passes on `n` pairs."""
    options, peer_model, tokenizer = inputs.prepare_model(model)
    pairs, pairs_path = _write_pairs(inputs, n, sentences_per_text)
    tokenized_pairs = []
    runs = []
    for pair in align_pairs(pairs, tokenizer):
        position_pairs = [(-1, -1), *filter(None, pair.find_word_ends(MAX_WORD_DISTANCE))]
        original_positions, modified_positions = zip(*position_pairs, strict=True)
        tokenized_pairs.append((pair.original.ids, pair.modified.ids, position_pairs))
        runs.append(Run(pair.original.ids, read=original_positions))
        runs.append(Run(pair.modified.ids, read=modified_positions))
    mean_length = sum(len(original) for original, _, _ in tokenized_pairs) // n
    job = peer_model.create_job(peers.compute_k_with_transformers, tokenized_pairs)
    return Case(
        description=f"{model}, {n} pairs of {mean_length} tokens",
        command="robustness",
        extract_values=extract_k_values,
        options=options | {"pairs": pairs_path, "cache": False},
        command_options=inputs.get_output_options("run"),
        peers=[Peer("transformers", job)],
        flop_count=count_flops(peer_model.directory, runs),
    )


CASES = {
    "patch-small": partial(
        create_patch_case, model="smollm2-135m-instruct", n=1, transformer_lens_n=1
    ),
    "patch-large": partial(create_patch_case, model="pythia-160m", n=10, transformer_lens_n=3),
    "gpu-patch-small": partial(create_patch_case, model=RANDOM_LLAMA, n=6, transformer_lens_n=2),
    "gpu-patch-large": partial(create_patch_case, model=RANDOM_LLAMA, n=60, transformer_lens_n=2),
    "robustness-small": partial(create_robustness_case, model="distilgpt2", n=60),
    "robustness-large": partial(create_robustness_case, model="distilgpt2", n=600),
    "robustness-long": partial(
        create_robustness_case, model="smollm2-135m-instruct", n=12, sentences_per_text=16
    ),
    "gpu-robustness": partial(create_robustness_case, model=RANDOM_LLAMA, n=2000),
}
