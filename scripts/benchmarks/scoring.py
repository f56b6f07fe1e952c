"""The cases of `eval` and `generate`."""

from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.case import Case, Peer
from benchmarks.flops import count_flops
from benchmarks.inputs import RANDOM_LLAMA, Inputs
from benchmarks.processes import Timing
from benchmarks.values import extract_code_points, extract_pair_accuracies, extract_row_nll
from interp_audit.data.row_types import Document
from interp_audit.data.sources import read_rows, read_sentences
from interp_audit.inference.metrics import flatten_candidates
from interp_audit.inference.sequences import tokenize_examples

_SENTENCES_PER_DOCUMENT = 32


def create_minimal_pairs_case(inputs: Inputs, model: str, n: int) -> Case:
    """Compare `eval` with minicons on `n` pairs of each BLiMP paradigm."""
    options, peer_model, tokenizer = inputs.prepare_model(model)
    source = inputs.get_data_source("blimp")
    pairs = read_rows(source, n=n)[0]
    sequences = tokenize_examples(flatten_candidates(pairs), tokenizer)
    job = peer_model.create_job(
        peers.score_pairs_with_minicons,
        [(pair.good, pair.bad) for pair in pairs],
        wrap=peers.wrap_with_minicons,
    )
    return Case(
        description=f"{model}, {len(pairs):,} BLiMP pairs",
        command="eval",
        extract_values=extract_pair_accuracies,
        options=options | {"data": source, "n": n},
        peers=[Peer("minicons", job, target_speedup=3, compare=_describe_disagreements)],
        flop_count=count_flops(peer_model.directory, [sequence.run for sequence in sequences]),
    )


def _describe_disagreements(timing: Timing, peer_timing: Timing) -> str:
    return f"{sum(timing.values != peer_timing.values)} pairs differ"


def create_likelihood_case(inputs: Inputs, model: str, data: str, n: int) -> Case:
    """Compare `eval` with transformers on `n` rows. WikiText is joined into long documents."""
    options, peer_model, tokenizer = inputs.prepare_model(model)
    source = inputs.get_data_source(data)
    if data == "wikitext":
        sentences = read_sentences(source)
        documents = [
            Document(" ".join(sentences[start : start + _SENTENCES_PER_DOCUMENT]))
            for start in range(0, n * _SENTENCES_PER_DOCUMENT, _SENTENCES_PER_DOCUMENT)
        ]
        source = inputs.write_rows(f"documents-{n}", documents)
    sequences = tokenize_examples(read_rows(source, n=n)[0], tokenizer)
    job = peer_model.create_job(
        peers.compute_nll_with_transformers,
        [(sequence.row_index, sequence.ids, sequence.target_start) for sequence in sequences],
    )
    mean_length = sum(len(sequence.ids) for sequence in sequences) // n
    return Case(
        description=f"{model}, {n:,} rows of {data}, of {mean_length} tokens",
        command="eval",
        extract_values=extract_row_nll,
        options=options | {"data": source, "n": n},
        peers=[Peer("transformers", job)],
        flop_count=count_flops(peer_model.directory, [sequence.run for sequence in sequences]),
    )


def create_generate_case(
    inputs: Inputs, model: str, sentence_count: int, max_new_tokens: int
) -> Case:
    """Compare greedy `generate` with transformers, after `sentence_count` WikiText sentences."""
    options, peer_model, tokenizer = inputs.prepare_model(model)
    sentences = read_sentences(inputs.get_data_source("wikitext"))[:sentence_count]
    prompt = " ".join(sentences) + " Then"
    prompt_ids = tokenizer.encode([prompt])[0].ids

    def compare_texts(timing: Timing, peer_timing: Timing) -> str:
        peer_ids = [int(token_id) for token_id in peer_timing.values]
        peer_text = tokenizer.backend.decode(peer_ids, skip_special_tokens=True)
        is_equal = np.array_equal(timing.values, [ord(character) for character in peer_text])
        return "same text" if is_equal else "different text"

    def create_peer(name: str, draft_token_count: int | None) -> Peer:
        job = peer_model.create_job(
            peers.generate_with_transformers, prompt_ids, max_new_tokens, draft_token_count
        )
        return Peer(name, job, compare=compare_texts)

    return Case(
        description=f"{model}, {max_new_tokens} tokens after {len(prompt_ids)}",
        command="generate",
        extract_values=extract_code_points,
        options=options | {"prompt": prompt, "max_new_tokens": max_new_tokens},
        peers=[create_peer("transformers", None), create_peer("with prompt lookup", 10)],
    )


CASES = {
    "pairs-small": partial(create_minimal_pairs_case, model="pythia-70m-deduped", n=2),
    "pairs-large": partial(create_minimal_pairs_case, model="pythia-14m", n=100),
    "eval-small": partial(create_likelihood_case, model="smollm2-135m-instruct", data="mbpp", n=10),
    "eval-large": partial(
        create_likelihood_case, model="distilgpt2", data="flores:eng_Latn", n=1000
    ),
    "eval-long": partial(create_likelihood_case, model="pythia-70m-deduped", data="wikitext", n=16),
    "gpu-eval": partial(create_likelihood_case, model=RANDOM_LLAMA, data="gsm8k", n=300),
    "generate-small": partial(
        create_generate_case, model="distilgpt2", sentence_count=1, max_new_tokens=32
    ),
    "generate-large": partial(
        create_generate_case, model="smollm2-135m", sentence_count=10, max_new_tokens=256
    ),
    "gpu-generate": partial(
        create_generate_case, model=RANDOM_LLAMA, sentence_count=10, max_new_tokens=128
    ),
}
