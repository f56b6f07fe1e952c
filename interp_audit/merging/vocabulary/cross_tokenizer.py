"""Merge parents whose tokenizers differ. Each parent is the target on the text that it samples.

1. Align the parents, each in its vocabulary, on parallel sentences or on shared tokens.
2. Remap their embedding rows to the merge's vocabulary (`remapping`).
3. Average or regress. To distill, retokenize the parents' samples with the merge's tokenizer.
"""

from dataclasses import replace
from functools import cached_property

import torch

from interp_audit.data.row_types import Document
from interp_audit.hooks.engine.sequence_packing import PackedSequences
from interp_audit.inference.metrics import RowScores
from interp_audit.inference.scoring import score_sequences
from interp_audit.inference.sequences import tokenize_examples
from interp_audit.merging.alignment.aligners import (
    align_by_embeddings,
    align_parents,
    compute_mean_relative_distance,
)
from interp_audit.merging.alignment.moments import PairedInputs
from interp_audit.merging.alignment.symmetries import has_known_symmetries
from interp_audit.merging.calibration import REGRESSION_PURPOSE, TRAINING_PURPOSE, Calibration
from interp_audit.merging.corrections.refit import RegressionBatch, refit_merge
from interp_audit.merging.merger import MergeOutput, Merger
from interp_audit.merging.parent_set import ParentSet, ValidationMetrics
from interp_audit.merging.recipe import Recipe
from interp_audit.merging.training.distillation import distill_models
from interp_audit.merging.training.loop import TOKENS_PER_STEP, get_next_token_labels
from interp_audit.merging.vocabulary.remapping import MergedVocabulary
from interp_audit.merging.vocabulary.texts import (
    decode_documents,
    interleave,
    pack_parallel_sentences,
    pack_shared_tokens,
    retokenize,
)
from interp_audit.merging.vocabulary.union import build_union_tokenizer, supports_union
from interp_audit.models.lazy_checkpoint import LazyCheckpoint
from interp_audit.models.weight_mapping import ModelWeights
from interp_audit.validation import broadcast_to_models

# One has no aligner: aligning on little shared text can harm parents with one initialization.
_REGRESSION_CANDIDATES = ("union+select+polish", "union+rotate+select+polish")


class CrossTokenizerMerger(Merger):
    """Its `datasets` are parallel text, one per parent, and only aligners use them."""

    @cached_property
    def _checkpoints(self) -> list[LazyCheckpoint]:
        return [parent.model for parent in self.parents]

    @cached_property
    def _calibrations(self) -> list[Calibration]:
        """One per parent, which samples from that parent alone."""
        return [self._create_calibration([parent], documents=None) for parent in self.parents]

    @cached_property
    def _vocabulary_cache(self) -> dict[str, MergedVocabulary]:
        return {
            "": MergedVocabulary.from_identity_mapping(self._checkpoints),
            "vocab": MergedVocabulary.from_anchor(self._checkpoints),
        }

    def get_vocabulary(self, step: str) -> MergedVocabulary:
        """Return the merge's vocabulary under the step "vocab" or "union", or under none ("")."""
        if step not in self._vocabulary_cache:
            tokenizer = build_union_tokenizer(self._checkpoints)
            self._vocabulary_cache[step] = MergedVocabulary.from_union(self._checkpoints, tokenizer)
        return self._vocabulary_cache[step]

    @property
    def token_counts(self) -> tuple[int, int]:
        """The numbers of calibration tokens that were used, and of validation tokens."""
        used_count = sum(calibration.used_token_count for calibration in self._calibrations)
        if self.datasets and self.alignment_errors:
            parallel_count = sum(
                int(sentences.positions.count_nonzero())
                for sentences in self._parallel_sentences[1]
            )
            used_count = max(used_count, parallel_count)
        validation_sets = self._get_validation_sequences()
        return used_count, sum(sequences.token_count for sequences in validation_sets)

    def _get_validation_sequences(self) -> list[PackedSequences]:
        return [calibration.validation_sequences for calibration in self._calibrations]

    def get_paired_inputs(self, parent_index: int) -> PairedInputs:
        """Return parallel sentences, or else shared tokens, for parents 0 and `parent_index`."""
        if self.datasets:
            pair = self._parallel_sentences[parent_index]
        else:
            pair = self._sample_shared_tokens(parent_index)
        device = self.functional_model.device
        return PairedInputs(
            [sequences.to(device) for sequences in pair], pooled=bool(self.datasets)
        )

    @cached_property
    def _parallel_sentences(self) -> dict[int, list[PackedSequences]]:
        """For each parent index from 1, the sentences of parent 0 and of that parent."""
        datasets = broadcast_to_models("calibration", self.datasets, len(self.parents))
        return {
            index: pack_parallel_sentences(
                [datasets[0], datasets[index]],
                [self._checkpoints[0], self._checkpoints[index]],
                self.context_length,
            )
            for index in range(1, len(self.parents))
        }

    def _sample_shared_tokens(self, parent_index: int) -> list[PackedSequences]:
        """Return samples of parents 0 and `parent_index`, without the tokens that either lacks."""
        vocabulary = self.get_vocabulary("vocab")
        samples = [
            vocabulary.remap_token_ids(self._calibrations[index].get_statistics_sequences(), index)
            for index in (0, parent_index)
        ]
        return pack_shared_tokens(
            samples,
            other_token_ids=vocabulary.parent_token_ids[parent_index],
            start_id=self.parents[0].start_token_id,
            context_length=self.context_length,
        )

    def _compute_alignment(self, aligner: str, forced: str) -> ParentSet:
        """Run `aligner`, on the embeddings of shared tokens or on activations."""
        if aligner.startswith("embed"):
            token_ids = self.get_vocabulary("vocab").parent_token_ids
            get_paired_inputs = self.get_paired_inputs if aligner == "embed-units" else None
            return align_by_embeddings(self.parent_set, token_ids, get_paired_inputs)
        compute_distance = None if forced or aligner == "rotate" else self._compute_parent_distance
        return align_parents(self.parent_set, self.get_paired_inputs, aligner, compute_distance)

    def _compute_parent_distance(
        self, parent_index: int, anchor: ModelWeights, other: ModelWeights
    ) -> float:
        """Return the distance between parents 0 and `parent_index`, in the vocabulary of 0."""
        vocabulary = self.get_vocabulary("vocab")
        pair_token_ids = vocabulary.parent_token_ids[[0, parent_index]]
        pair_vocabulary = replace(vocabulary, parent_token_ids=pair_token_ids)
        return compute_mean_relative_distance(*pair_vocabulary.remap_embeddings([anchor, other]))

    def _merge_parents(self, recipe: Recipe) -> MergeOutput:
        """Apply the aligner, vocabulary step, operator and correction of `recipe`."""
        vocabulary = self.get_vocabulary(recipe.vocabulary)
        aligned = self.align(recipe.aligner, recipe.forced)
        remapped = aligned.with_parents(vocabulary.remap_embeddings(aligned.parents))
        if not recipe.correction:
            merged = self._apply_operator(remapped, recipe.operator)
            return MergeOutput(merged, recipe, vocabulary.template)
        samples = self._sample_per_parent(REGRESSION_PURPOSE, self.regression_token_count)
        batches = interleave(
            [
                RegressionBatch(vocabulary.remap_token_ids(batch, index), (index,))
                for batch in sequences.iterate_batches()
            ]
            for index, sequences in enumerate(samples)
        )
        vocabulary_mask = (vocabulary.parent_token_ids >= 0).to(self.functional_model.device)
        merged = refit_merge(
            replace(remapped, vocabulary_mask=vocabulary_mask),
            batches,
            select=recipe.correction == "select",
            polish=bool(recipe.polish),
        )
        return MergeOutput(merged, recipe, vocabulary.template)

    def _list_auto_candidates(self, recipe: Recipe) -> tuple[list[str], list[str]]:
        """Return the cheap and the expensive methods of `auto`, with `union` where it applies."""
        step = recipe.vocabulary or ("union" if supports_union(self._checkpoints) else "vocab")
        if not has_known_symmetries(self.functional_model.template):
            return [step], []
        expensive = [f"{step}+rotate"]
        if step == "union":
            expensive += _REGRESSION_CANDIDATES
        return [step], expensive

    def _train_with_control(self, output: MergeOutput) -> list[ModelWeights]:
        """Train the merge and the remapped first parent to predict the parents' samples."""
        vocabulary = self.get_vocabulary(output.recipe.vocabulary)
        steps = self.settings.steps
        samples = self._sample_per_parent(TRAINING_PURPOSE, steps * TOKENS_PER_STEP)
        documents = []
        for checkpoint, sequences in zip(self._checkpoints, samples, strict=True):
            documents += retokenize(sequences, checkpoint, vocabulary.template)
        generator = torch.Generator().manual_seed(self.settings.seed)
        order = torch.randperm(len(documents), generator=generator).tolist()
        shuffled = [documents[index] for index in order]
        model = self.functional_model
        sequences = PackedSequences.from_documents(shuffled, self.context_length).to(model.device)
        students = [output.weights, vocabulary.remap_embeddings(self.parent_set.parents)[0]]
        return distill_models(model, students, sequences, steps, get_next_token_labels)

    def _sample_per_parent(self, purpose: str, token_count: int) -> list[PackedSequences]:
        """Sample `token_count` tokens in all, divided among the parents by their merge weights."""
        token_count = self.settings.tokens or token_count
        pairs = zip(self._calibrations, self.parent_set.merge_weights, strict=True)
        return [
            calibration.sample_sequences(purpose, max(1, round(merge_weight * token_count)))
            for calibration, merge_weight in pairs
        ]

    @cached_property
    def _validation_texts(self) -> list[list[Document]]:
        """The validation set of each parent, decoded to text."""
        pairs = zip(self._get_validation_sequences(), self._checkpoints, strict=True)
        return [
            [Document(text) for text in decode_documents(sequences, checkpoint) if text]
            for sequences, checkpoint in pairs
        ]

    def score_validation_texts(
        self, weights: ModelWeights, template: LazyCheckpoint
    ) -> list[RowScores]:
        """Score `weights`, with the tokenizer of `template`, on each parent's validation text."""
        model = next(
            (parent.functional_model for parent in self.parents if parent.model is template),
            self.functional_model,
        )
        scores = []
        for documents in self._validation_texts:
            sequences = tokenize_examples(documents, template.wrap_tokenizer(), self.context_length)
            losses = score_sequences(model.create_engine(weights), sequences)
            scores.append(RowScores.from_losses(sequences, losses))
        return scores

    @cached_property
    def _floor_scores(self) -> list[RowScores]:
        """Each parent's scores on the validation text that it sampled."""
        return [
            self.score_validation_texts(parent.weights, parent.model)[index]
            for index, parent in enumerate(self.parents)
        ]

    def _normalize_losses(self, scores: list[RowScores]) -> list[float]:
        """Convert the scores on each parent's text to nats per token of that parent."""
        return [
            text_scores.penalized_nll.sum() / floor.token_counts.sum()
            for text_scores, floor in zip(scores, self._floor_scores, strict=True)
        ]

    def _average_losses(self, losses: list[float]) -> float:
        """Return the mean of one loss per parent, weighted by the merge weights."""
        pairs = zip(self.parent_set.merge_weights, losses, strict=True)
        return sum(merge_weight * loss for merge_weight, loss in pairs)

    def evaluate(
        self, weights: ModelWeights, template: LazyCheckpoint | None = None
    ) -> ValidationMetrics:
        """Score `weights` on the validation texts, in nats per token of each text's parent.

        A parent sampled its text, so the loss in excess of that parent's estimates the KL from it.
        """
        scores = self.score_validation_texts(weights, template or self.parents[0].model)
        losses = self._normalize_losses(scores)
        floors = self._normalize_losses(self._floor_scores)
        kl_to_parents = [loss - floor for loss, floor in zip(losses, floors, strict=True)]
        return ValidationMetrics(self._average_losses(losses), kl_to_parents)

    @cached_property
    def parent_metrics(self) -> list[ValidationMetrics]:
        return [self.evaluate(parent.weights, parent.model) for parent in self.parents]

    def _compute_mean_parent_loss(self) -> float:
        """Return the weighted mean of each parent's loss on the text that it sampled."""
        return self._average_losses(self._normalize_losses(self._floor_scores))

    def compute_imbalance(self, output: MergeOutput) -> float | None:
        """Return None: KL divergences in different parents' tokens are not comparable."""
        return None
