"""The text and minimal pairs on which models are evaluated, tokenized once per tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from interp_audit.data.row_types import Example, MinimalPair
from interp_audit.hooks.engine.core import BatchPlan, Engine
from interp_audit.inference.metrics import (
    RowScores,
    compute_pair_accuracy,
    flatten_candidates,
    summarize_accuracy,
)
from interp_audit.inference.scoring import SequenceScorer
from interp_audit.inference.sequences import TokenSequence, tokenize_examples
from interp_audit.merging.audit.ledger_schema import CorpusPlan, Score
from interp_audit.models.tokenizer import Tokenizer, count_common_prefix


class _BatchCachingScorer:
    """Scores fixed sequences, and reuses the batch plans while the model dimensions stay equal."""

    def __init__(self, sequences: Sequence[TokenSequence]) -> None:
        self._sequences = sequences
        self._scorer = SequenceScorer(sequences, compute_top1=False)
        self._planned_dimensions: tuple[int, ...] | None = None
        self._batch_plans: list[BatchPlan] = []

    def score_rows(self, engine: Engine) -> RowScores:
        """Return the loss of each row under the model that `engine` runs."""
        config = engine.network.cfg
        dimensions = (config.d_model, config.d_mlp, config.n_heads, config.d_vocab)
        if dimensions != self._planned_dimensions:
            self._batch_plans = list(self._scorer.plan_batches(engine))
            self._planned_dimensions = dimensions
        losses = self._scorer.compute_losses(engine, self._batch_plans)
        return RowScores.from_losses(self._sequences, losses)


class TokenizedDataset:
    """An `EvaluationDataset` under one tokenizer and one context length."""

    def __init__(
        self, text_sequences: Sequence[TokenSequence], pair_sequences: Sequence[TokenSequence]
    ) -> None:
        self._text_scorer = _BatchCachingScorer(text_sequences)
        self._pair_scorer = (
            _BatchCachingScorer(_skip_shared_prefixes(pair_sequences)) if pair_sequences else None
        )
        token_count = sum(sequence.target_count for sequence in pair_sequences)
        unknown_count = sum(sequence.unknown_count for sequence in pair_sequences)
        self._pairs_unk_rate = unknown_count / max(token_count, 1)

    def compute_loss(self, engine: Engine) -> float:
        """Return the loss on the text, in nats per token."""
        return self._text_scorer.score_rows(engine).nats_per_token

    def evaluate_model(self, engine: Engine) -> Score:
        """Return the loss on the text and, if there are minimal pairs, the accuracy on them."""
        text_scores = self._text_scorer.score_rows(engine)
        pair_metrics = None
        if self._pair_scorer:
            pair_scores = self._pair_scorer.score_rows(engine)
            pair_metrics = summarize_accuracy(compute_pair_accuracy(pair_scores))
        return Score(
            nats_per_token=text_scores.nats_per_token,
            nats_per_byte=text_scores.nats_per_byte,
            uncharged_nats_per_byte=text_scores.unpenalized_nats_per_byte,
            bytes_per_token=text_scores.bytes_per_token,
            unk_rate=text_scores.unk_rate,
            accuracy=pair_metrics.accuracy if pair_metrics else None,
            ties=pair_metrics.ties if pair_metrics else None,
            pairs_unk_rate=self._pairs_unk_rate,
        )


def _skip_shared_prefixes(sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
    """Start the targets of each minimal pair at the first token where its sentences differ.

    Rows 2k and 2k + 1 form a pair. Their shared prefix adds the same loss to both, so it need not
    be unembedded.
    """
    first_windows = {sequence.row_index: sequence for sequence in reversed(sequences)}
    trimmed = []
    for sequence in sequences:
        if sequence is first_windows[sequence.row_index]:
            counterpart = first_windows[sequence.row_index ^ 1]
            prefix_length = count_common_prefix(sequence.ids[:-1], counterpart.ids[:-1])
            sequence = replace(sequence, target_start=prefix_length)
        trimmed.append(sequence)
    return trimmed


@dataclass
class EvaluationDataset:
    """The text and the minimal pairs of one language. The stored formats call it a corpus."""

    plan: CorpusPlan
    examples: Sequence[Example]
    minimal_pairs: Sequence[MinimalPair]
    _cache: dict[tuple[str, int], TokenizedDataset] = field(default_factory=dict)

    def with_name(self, name: str) -> EvaluationDataset:
        """Return a renamed copy that shares the tokenization cache."""
        return replace(self, plan=self.plan.model_copy(update={"name": name}))

    def tokenize(
        self, tokenizer: Tokenizer, context_length: int, tokenizer_id: str | None
    ) -> TokenizedDataset:
        """Return the tokenized dataset. It is cached under `tokenizer_id`, unless that is None."""
        if tokenizer_id and (tokenizer_id, context_length) in self._cache:
            return self._cache[tokenizer_id, context_length]
        pair_sentences = flatten_candidates(self.minimal_pairs)
        tokenized = TokenizedDataset(
            text_sequences=tokenize_examples(self.examples, tokenizer, context_length),
            pair_sequences=tokenize_examples(pair_sentences, tokenizer, context_length),
        )
        if tokenizer_id:
            self._cache[tokenizer_id, context_length] = tokenized
        return tokenized
