"""The records of a merge and of an alignment, and the metrics that fill them."""

from collections.abc import Sequence

from interp_audit.errors import InputError
from interp_audit.merging.merger import MergeOutput, Merger, MergeSettings
from interp_audit.merging.parent_set import ValidationMetrics
from interp_audit.merging.vocabulary import MAX_UNKNOWN_RATE
from interp_audit.merging.vocabulary.cross_tokenizer import CrossTokenizerMerger
from interp_audit.merging.vocabulary.remapping import compute_vocabulary_overlap
from interp_audit.merging.weight_similarity import WeightSimilarity
from interp_audit.records import Record

_MERGE_LABEL = "the merge"
_MAX_BALANCED_IMBALANCE = 0.25


class ValidationLoss(Record):
    """A model's scores on the validation set, in nats per token. None if they are not finite."""

    name: str
    loss: float | None  # the cross-entropy against the parents' mean prediction
    kl_to_parents: list[float] | None

    @classmethod
    def from_metrics(cls, name: str, metrics: ValidationMetrics) -> ValidationLoss:
        if not metrics.is_finite:
            return cls(name=name, loss=None, kl_to_parents=None)
        return cls(name=name, loss=metrics.loss, kl_to_parents=metrics.kl_to_parents)


class TokenizerMetrics(Record):
    """The scores of the model `tokenizer` on the validation text of the parent `text_of`."""

    tokenizer: str
    text_of: str
    unk_rate: float
    bytes_per_token: float
    nats_per_byte: float
    marked: bool  # whether `unk_rate` is so high that the score is unreliable


class MergeMetrics(Record):
    """These fields keep their defaults unless the merge used activations."""

    # These two are set only across tokenizers. The rows of the merge follow those of the parents.
    tokenizers: Sequence[TokenizerMetrics] = ()
    vocab_overlap: float | None = None
    kl_to_parents: list[float] | None = None  # KL(parent ‖ merge)
    kl_between_parents: float | None = None  # KL(first ‖ second); for more, the mean over pairs
    balanced: bool | None = None  # None unless the merge weights are equal
    # The merge, its parents, any control, and the candidates of `auto`.
    held_back: Sequence[ValidationLoss] = ()
    max_logprob_error: float | None = None  # the largest change that the alignment caused
    calibration_tokens: int = 0
    held_back_tokens: int = 0  # in the validation set


class MergeProvenance(Record):
    method: str
    parents: list[str]
    settings: MergeSettings
    kinship: list[WeightSimilarity]


def compute_merge_metrics(merger: Merger, output: MergeOutput) -> MergeMetrics:
    """Score `output`, its parents and any control on the validation set of `merger`."""
    metrics = merger.evaluate(output.weights, output.template)
    if not metrics.is_finite:
        raise InputError(
            f"{output.recipe} gave non-finite outputs. Use another `method` or `dtype`."
        )
    names = [parent.model.name for parent in merger.parents]
    named_metrics = [(_MERGE_LABEL, metrics), *zip(names, merger.parent_metrics, strict=True)]
    if output.control:
        control_metrics = merger.evaluate(output.control, output.template)
        named_metrics.append((f"control: {names[0]}, trained alike", control_metrics))
    for method, candidate_metrics in output.candidate_metrics.items():
        named_metrics.append((f"tried: {method}", candidate_metrics))
    imbalance = merger.compute_imbalance(output)
    calibration_token_count, validation_token_count = merger.token_counts
    tokenizer_metrics: Sequence[TokenizerMetrics] = ()
    vocabulary_overlap = None
    if isinstance(merger, CrossTokenizerMerger):
        tokenizer_metrics = _compute_tokenizer_metrics(merger, output)
        anchor, *others = (parent.model for parent in merger.parents)
        vocabulary_overlap = min(compute_vocabulary_overlap(anchor, other) for other in others)
    return MergeMetrics(
        tokenizers=tokenizer_metrics,
        vocab_overlap=vocabulary_overlap,
        kl_to_parents=metrics.kl_to_parents,
        kl_between_parents=merger.kl_between_parents,
        balanced=None if imbalance is None else imbalance <= _MAX_BALANCED_IMBALANCE,
        held_back=[ValidationLoss.from_metrics(name, values) for name, values in named_metrics],
        max_logprob_error=merger.alignment_errors.get(output.recipe.aligner),
        calibration_tokens=calibration_token_count,
        held_back_tokens=validation_token_count,
    )


def _compute_tokenizer_metrics(
    merger: CrossTokenizerMerger, output: MergeOutput
) -> list[TokenizerMetrics]:
    """Score each parent, and last the merge, on every parent's validation text."""
    models = [(parent.model.name, parent.weights, parent.model) for parent in merger.parents]
    models.append((_MERGE_LABEL, output.weights, output.template))
    return [
        TokenizerMetrics(
            tokenizer=name,
            text_of=parent.model.name,
            unk_rate=scores.unk_rate,
            bytes_per_token=scores.bytes_per_token,
            nats_per_byte=scores.nats_per_byte,
            marked=scores.unk_rate >= MAX_UNKNOWN_RATE,
        )
        for name, weights, template in models
        for parent, scores in zip(
            merger.parents, merger.score_validation_texts(weights, template), strict=True
        )
    ]
