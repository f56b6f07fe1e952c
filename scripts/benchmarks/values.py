"""Extract from each result the numbers that its peers also compute.

These are separate from the cases, so that unpickling a job does not import the cases' dependencies.
"""

from typing import Any


def extract_delta_k(result: Any) -> list[Any]:
    return [pair.delta_k for pair in result.pairs]


def extract_k_values(result: Any) -> list[Any]:
    """Return, for each pair, K at the last token and then at each distance that it has."""
    model = result.models[0]
    return [
        [k, *(value for value in k_by_distance if value is not None)]
        for k, k_by_distance in zip(model.k, model.k_by_distance, strict=True)
    ]


def extract_pair_accuracies(result: Any) -> list[Any]:
    return [[row.credit for row in result.rows]]


def extract_row_nll(result: Any) -> list[Any]:
    return [[row.nats for row in result.rows]]


def extract_code_points(result: Any) -> list[Any]:
    return [[ord(character) for character in result.text]]


def extract_log_gates(result: Any) -> list[Any]:
    return [result.controller.dense()]


def extract_losses_and_accuracies(result: Any) -> list[Any]:
    return [(record.loss, record.accuracy) for record in result.records]


def discard_result(result: Any) -> list[Any]:
    return []
