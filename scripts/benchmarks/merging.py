"""The cases of `align`, `merge` and `audit`."""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import peers
from benchmarks.case import Case, Peer
from benchmarks.inputs import RANDOM_LLAMA, RANDOM_MODEL_CONFIGS, RANDOM_PYTHIA, Inputs
from benchmarks.values import discard_result, extract_losses_and_accuracies
from interp_audit.data.row_types import Document
from interp_audit.data.sources import read_rows, read_sentences
from interp_audit.formatting import format_count
from interp_audit.inference.metrics import flatten_candidates
from interp_audit.inference.sequences import tokenize_examples

_TIES_DENSITY = 0.3
_AUDIT_METHODS = ["average", "permute", "permute+repair"]
_PEER_PAIR_COUNT = 3


def create_align_case(inputs: Inputs, model: str, token_count: int) -> Case:
    """Compare `align` with one forward pass of each model over the calibration tokens."""
    first_directory = inputs.fetch_checkpoint(model)
    _, _, tokenizer = inputs.prepare_model(model)
    if model in RANDOM_MODEL_CONFIGS:
        second_directory = inputs.fetch_checkpoint(model, seed=1)
    else:
        save_copy = partial(_save_perturbed_copy, first_directory)
        second_directory = inputs.create_cached(f"perturbed-{model}", save_copy)
    directories = [first_directory, second_directory]
    ids = []
    documents = []
    for text in tokenizer.encode(read_sentences(inputs.get_data_source("wikitext"))):
        if len(ids) >= token_count:
            break
        ids += text.ids
        documents.append(Document(text.text))
    calibration_path = inputs.write_rows(f"calibration-{model}-{token_count}", documents)
    peer_models = [peers.PeerModel(directory, "float32") for directory in directories]
    job = partial(peers.prepare_forward_passes, peer_models, ids)
    return Case(
        description=f"{model}, {token_count:,} tokens",
        command="align",
        extract_values=discard_result,
        arguments=directories,
        options={"calibration": calibration_path, "tokens": token_count},
        command_options=inputs.get_output_options("aligned"),
        peers=[Peer("two forward passes", job, target_speedup=1 / 3)],
    )


def _save_perturbed_copy(directory: str, output_directory: Path) -> None:
    """Permute the MLP neurons of a GPT-NeoX model, and add noise of the weights' own scale."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    model.requires_grad_(False)
    for block in model.base_model.layers:
        up, down = block.mlp.dense_h_to_4h, block.mlp.dense_4h_to_h
        permutation = torch.randperm(len(up.weight))
        for tensor in (up.weight, up.bias, down.weight.T):
            tensor.copy_(tensor[permutation] + tensor.std() * torch.randn_like(tensor))
    model.save_pretrained(output_directory)
    AutoTokenizer.from_pretrained(directory).save_pretrained(output_directory)


def create_ties_case(inputs: Inputs, model: str, fine_tunes: Sequence[str]) -> Case:
    """Compare a TIES merge with mergekit's. Each of `fine_tunes` is a model or a dataset."""
    base = inputs.fetch_checkpoint(model)
    parents = []
    for name in fine_tunes:
        if name.startswith(model):
            parents.append(inputs.fetch_checkpoint(name))
        else:
            save_model = partial(_save_fine_tuned_model, base, inputs.get_data_source(name))
            parents.append(inputs.create_cached(f"tuned-{model}-{name}", save_model))
    mergekit_config = {
        "merge_method": "ties",
        "base_model": base,
        "dtype": "float32",
        "models": [
            {"model": parent, "parameters": {"weight": weight, "density": _TIES_DENSITY}}
            for parent, weight in zip(parents, (1, 0.5), strict=True)
        ],
    }
    config_path = inputs.scratch_directory / "ties.yml"
    config_path.write_text(json.dumps(mergekit_config))
    peer_directory = inputs.scratch_directory / "mergekit"
    shutil.rmtree(peer_directory, ignore_errors=True)
    options = {"method": "ties", "base": base, "weights": "1,0.5", "density": _TIES_DENSITY}
    options |= inputs.get_output_options("merged")
    peer = Peer(
        "mergekit",
        ["-m", "mergekit.scripts.run_yaml", config_path, peer_directory],
        compare=lambda *_: _compare_ties_merges(options["out"], peer_directory, base, parents),
    )
    return Case(
        description=f"TIES of two fine-tunes of {model}",
        command="merge",
        extract_values=discard_result,
        arguments=parents,
        options=options,
        peers=[peer],
    )


def _save_fine_tuned_model(base: str, data_source: str, output_directory: Path) -> None:
    """Train `base` for four steps on `data_source`, and save it in bfloat16."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(base)
    ids = tokenizer.encode("\n".join(read_sentences(data_source)[:100]))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4, fused=True)
    for batch in torch.tensor(ids[:1024]).view(4, 2, 128):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


def _load_state_dict(directory: str | Path) -> dict[str, torch.Tensor]:
    state_dict = {}
    for path in Path(directory).glob("*.safetensors"):
        state_dict |= load_file(path)
    return state_dict


def _compare_ties_merges(
    directory: Path, peer_directory: Path, base: str, parents: Sequence[str]
) -> str:
    """Describe the largest difference between two merges, excluding ties at the trim threshold.

    Of the deltas whose magnitude equals the threshold, each tool may retain a different subset.
    """
    peer_state_dict = _load_state_dict(peer_directory)
    base_state_dict = _load_state_dict(base)
    parent_state_dicts = [_load_state_dict(parent) for parent in parents]
    max_difference = tied_count = element_count = 0
    for key, merged in _load_state_dict(directory).items():
        base_tensor = base_state_dict[key].float()
        deltas = [state_dict[key].float() - base_tensor for state_dict in parent_state_dicts]
        magnitudes = torch.stack(deltas).abs().flatten(1)
        trimmed_count = merged.numel() - int(_TIES_DENSITY * merged.numel())
        thresholds = magnitudes.kthvalue(trimmed_count + 1, dim=1, keepdim=True).values
        is_tied = (magnitudes == thresholds).any(0)
        differences = (merged - peer_state_dict[key]).abs().flatten()
        max_difference = max(max_difference, (differences * ~is_tied).max())
        tied_count += is_tied.sum()
        element_count += len(is_tied)
    return (
        f"max difference {max_difference:.0e}, "
        f"excluding {tied_count / element_count:.1%} tied at the threshold"
    )


def create_auto_merge_case(inputs: Inputs) -> Case:
    return Case(
        description="`auto` on two seeds",
        command="merge",
        extract_values=discard_result,
        arguments=[inputs.get_seed_model(1), inputs.get_seed_model(2)],
        options=inputs.get_output_options("auto"),
    )


def create_audit_case(inputs: Inputs, model_count: int) -> Case:
    """Compare `audit` with a loop of `merge` over the first few pairs, extrapolated to all."""
    models = [inputs.get_seed_model(seed) for seed in range(1, model_count + 1)]
    data = inputs.get_data_source("flores:eng_Latn")
    blimp = inputs.get_data_source("blimp")
    _, _, tokenizer = inputs.prepare_model(models[0])

    def tokenize_rows(rows) -> list[peers.ScoredSequence]:
        return [
            (sequence.row_index, sequence.ids, sequence.target_start)
            for sequence in tokenize_examples(rows, tokenizer)
        ]

    model_pairs = list(combinations(models, 2))
    peer_pairs = model_pairs[:_PEER_PAIR_COUNT]
    job = partial(
        peers.prepare_merge_loop,
        model_pairs=peer_pairs,
        methods=_AUDIT_METHODS,
        texts=tokenize_rows(read_rows(data)[0]),
        minimal_pair_sentences=tokenize_rows(flatten_candidates(read_rows(blimp)[0])),
        output_directory=inputs.scratch_directory / "merge-loop",
    )
    time_scale = len(model_pairs) / len(peer_pairs)
    output_directory = inputs.scratch_directory / "audit"
    shutil.rmtree(output_directory, ignore_errors=True)
    return Case(
        description=f"{model_count} seeds, {format_count(len(model_pairs), 'pair')}, 3 methods",
        command="audit",
        extract_values=extract_losses_and_accuracies,
        arguments=models,
        options={"methods": ",".join(_AUDIT_METHODS), "data": data, "minimal_pairs": blimp},
        command_options={"out": output_directory},
        peers=[Peer("a loop of `merge`", job, target_speedup=2.5, time_scale=time_scale)],
    )


CASES = {
    "align-small": partial(create_align_case, model="pythia-70m", token_count=4096),
    "align-large": partial(create_align_case, model="pythia-160m", token_count=16384),
    "gpu-align-small": partial(create_align_case, model=RANDOM_PYTHIA, token_count=16384),
    "gpu-align-large": partial(create_align_case, model=RANDOM_LLAMA, token_count=16384),
    "merge-small": partial(create_ties_case, model="distilgpt2", fine_tunes=["wikitext", "gsm8k"]),
    "merge-large": partial(
        create_ties_case, model="smollm2-135m", fine_tunes=["smollm2-135m-instruct", "gsm8k"]
    ),
    "merge-auto": create_auto_merge_case,
    "audit-small": partial(create_audit_case, model_count=2),
    "audit-large": partial(create_audit_case, model_count=6),
    "gpu-audit": partial(create_audit_case, model_count=4),
}
