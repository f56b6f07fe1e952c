"""The headings that terminals and pages show for a table's keys. JSON and CSV have the keys."""

import re

_CAPITALIZED_KEYS = """
    accuracy accuracy_gain answer attached bad barrier better_parent_accuracy chance change
    condition cosine device done edit entropy evidence excess_recovery failed family fingerprint
    flip_rate floor gain gate_cosine gates good group head language layer layers likelihood_gain
    loss margin_retained mean mean_loss method model name not_applicable null_mean opposing
    opposing_gates original outcome overlap parameters parent_accuracy perplexity picked_from
    planned prediction predictor prompt reason recovery refitted related remedy rescue revision role
    row setting shape sharpened source step task ties token_accuracy tokenizer tokens union unit
    value varies verdict waiting weight
""".split()  # noqa: SIM905

HEADINGS = {key: key.replace("_", " ").capitalize() for key in _CAPITALIZED_KEYS} | {
    "a": "A",
    "b": "B",
    "accuracy_norm": "Accuracy per byte",
    "at_bound": "At the bound",
    "auroc": "AUROC",
    "bad_log_prob": "log p(bad)",
    "beats_naive": "Beats average",
    "best_delta_floor": "Best Δfloor",
    "bytes_per_token": "Bytes/token",
    "cells": "Jobs",
    "chance_overlap_gates": "Overlap by chance",
    "cka_mean": "Mean CKA",
    "control_delta_floor": "Control's Δfloor",
    "control_delta_k": "Random-source ΔK",
    "control_recovery": "Random-source recovery",
    "coord_share_bnd_perm": "Distance removed by permuting",
    "crossover_depth": "Crossover depth",
    "delta_floor": "Δfloor",
    "delta_k": "ΔK",
    "exact": "Exact match",
    "excess_kept": "Retention above random",
    "gate_l2": "Log-gate norm",
    "gate_l2_a": "Norm of A",
    "gate_l2_b": "Norm of B",
    "good_log_prob": "log p(good)",
    "growth": "Change in gain",
    "half_depth": "Half depth",
    "kept": "Retention",
    "marked": "Many unknown tokens",
    "max_log_gate": "Bound",
    "mean_delta_floor": "Mean Δfloor",
    "mean_k": "Mean K",
    "mean_kl": "Mean KL",
    "median_delta_floor": "Median Δfloor",
    "naive_delta_floor": "Δfloor of average",
    "nats": "NLL (nats)",
    "nats_per_byte": "Nats/byte",
    "nats_per_token": "Nats/token",
    "nll": "NLL",
    "operator": "Perturbation",
    "overlap_gates": "Shared gates",
    "picked_delta_floor": "Δfloor of best pick",
    "picked_rescue": "Rescue of best pick",
    "rounding_kl": "Rounding KL",
    "spearman": "Spearman's ρ",
    "start": "Start of text",
    "text_of": "On the text of",
    "token_count_n": "n, equal token counts",
    "token_count_r": "r, equal token counts",
    "token_rank_r": "r with token rank",
    "union_gates": "Gates in the union",
    "unk_rate": "Unknown tokens",
    "vocab_overlap": "Vocabulary overlap",
    "worst_delta_floor": "Worst Δfloor",
    "worst_imbalance": "Worst imbalance",
}
_KL_FROM_PARENT = re.compile(r"kl_from_(\d+)")


def format_heading(key: str) -> str:
    """Return the heading of the column `key`. Any other key, such as a name, is unchanged."""
    if match := _KL_FROM_PARENT.fullmatch(key):
        return f"KL from parent {match[1]}"
    return HEADINGS.get(key, key)
