"""The engine behind every analysis: it takes runs, and returns values at their read positions.

1. Sort the runs and group them into batches under a memory budget (`batching`).
2. Merge a batch into a prefix tree, where a patch adds only the nodes it affects (`prefix_tree`).
3. Run the tree through the blocks, up to the highest captured one (`tree_backend`).
4. Unembed only the read positions, in chunks (`Engine.unembed`, or `Engine.predict` for targets).

Memory does not grow with the number of runs, beyond the values that are returned. A model with
user hooks or replaced modules runs one sequence at a time instead (`bridge_backend`).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.hooks.bridge_adapter import BridgeAdapter, find_user_hooks
from interp_audit.hooks.engine.batching import BatchPlanner
from interp_audit.hooks.engine.bridge_backend import run_through_bridge
from interp_audit.hooks.engine.chunked_cross_entropy import Predictions, compute_predictions
from interp_audit.hooks.engine.input_validation import validate_runs
from interp_audit.hooks.engine.lm_head import LMHead
from interp_audit.hooks.engine.oom_retry import (
    map_with_oom_splitting,
    retry_on_oom,
    scale_batch_size,
)
from interp_audit.hooks.engine.prefix_tree import IntArray, PrefixTree
from interp_audit.hooks.engine.tree_backend import run_prefix_tree
from interp_audit.hooks.interventions import Capture, Run, Site
from interp_audit.models.device_profile import get_device_profile
from interp_audit.models.devices import format_dtype
from interp_audit.models.dtypes import is_half_precision
from interp_audit.progress import ProgressCallback

Readout = Callable[..., Tensor]

_SORT_CHUNK_SIZE = 16384  # runs that are sorted together to find common prefixes


@dataclass(frozen=True)
class BatchOutput:
    """The activations that were captured for one batch of runs.

    Attributes:
        run_count: Number of runs in the batch.
        reads: Index of each row's read position, counted over all runs in input order.
        captured: Activations of each captured site, as [reads, channels].
        nodes: Prefix tree node of each row. Rows with the same node have the same activations.
    """

    run_count: int
    reads: Tensor
    captured: dict[Site, Tensor]
    nodes: IntArray


@dataclass(frozen=True)
class BatchPlan:
    """The runs of one batch and their read indices. It does not depend on the weights."""

    runs: Sequence[Run]
    reads: Tensor

    @property
    def run_count(self) -> int:
        return len(self.runs)

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree(self.runs)

    def split_in_half(self) -> list[BatchPlan]:
        middle = len(self.runs) // 2
        read_count = sum(len(run.read) for run in self.runs[:middle])
        return [
            BatchPlan(self.runs[:middle], self.reads[:read_count]),
            BatchPlan(self.runs[middle:], self.reads[read_count:]),
        ]


@dataclass(frozen=True)
class Engine:
    """Executes many runs with interventions, computing each shared prefix only once.

    Args:
        network: The `network` attribute of a `HookedTransformer`.
        memory: Limit on the activations of a batch, in bytes. None selects a default for the
            device.
    """

    network: BridgeAdapter
    memory: int | None = None

    @property
    def final(self) -> Site:
        """The residual stream after the last block, whose activations `unembed` takes."""
        return Site("resid", self.network.cfg.n_layers - 1)

    def stream(
        self, runs: Iterable[Run], captures: Sequence[Capture] = (), grad: bool = False
    ) -> Iterator[BatchOutput]:
        """Execute `runs`, and yield the captured activations one batch at a time.

        Args:
            runs: The runs to execute. They are consumed lazily, and reordered into batches.
            captures: The sites to capture. The default is the `final` site.
            grad: Whether to give each batch its own autograd graph, which leads back to the
                log-gates of any attached `Scale`.

        Returns:
            An iterator of batches. Row `i` of `batch.captured[site]` belongs to read position
            number `batch.reads[i]`, counted over all runs in input order.
        """
        sites = list(dict.fromkeys(capture.site for capture in captures)) or [self.final]
        for site in sites:
            self.network.validate_site(site)
        yield from self.execute(self.plan(runs, sites, grad), sites, grad)

    def plan(self, runs: Iterable[Run], sites: Sequence[Site], grad: bool) -> Iterator[BatchPlan]:
        """Validate `runs` and group them into batches, which `execute` can run repeatedly.

        Args:
            runs: The runs to group.
            sites: The sites that will be captured, for the memory estimate.
            grad: Whether an autograd graph will be retained, for the memory estimate.

        Returns:
            An iterator of batch plans.
        """
        planner = BatchPlanner(self.network, sites, grad, self.memory)
        run_iterator = iter(runs)
        read_count = 0
        while chunk := list(islice(run_iterator, _SORT_CHUNK_SIZE)):
            validate_runs(self.network, chunk)
            offsets = np.cumsum([read_count, *(len(run.read) for run in chunk)]).tolist()
            batches: Iterable[list[int]]
            if self.network.has_user_modifications:
                batches = ([index] for index in range(len(chunk)))
            else:
                batches = planner.iterate_batches(chunk)
            for indices in batches:
                reads = [read for i in indices for read in range(offsets[i], offsets[i + 1])]
                yield BatchPlan([chunk[i] for i in indices], torch.tensor(reads))
            read_count = offsets[-1]

    def execute(
        self, plan: Iterable[BatchPlan], sites: Sequence[Site], grad: bool
    ) -> Iterator[BatchOutput]:
        """Run planned batches, splitting those that run out of GPU memory.

        Args:
            plan: The batches that `plan` returned.
            sites: The sites to capture.
            grad: Whether to retain an autograd graph for each batch.

        Returns:
            An iterator of batch outputs, as from `stream`.
        """
        run_batch = partial(self._run_batch, sites=sites, grad=grad)
        return map_with_oom_splitting(run_batch, plan, self._describe_oom)

    def capture(self, runs: Iterable[Run], site: Site | None = None) -> Tensor:
        """Return one site's activations at all read positions.

        Args:
            runs: The runs to execute.
            site: The site to capture. The default is the `final` site.

        Returns:
            A tensor [reads, channels], in input order.
        """
        site = site or self.final
        batches = self.stream(runs, [Capture(site)])
        return _concatenate_in_order([(batch.reads, batch.captured[site]) for batch in batches])

    def read(
        self,
        runs: Iterable[Run],
        readout: Readout,
        *extras: Tensor,
        progress_callback: ProgressCallback | None = None,
    ) -> Tensor:
        """Apply `readout` to the next-token log-probabilities at all read positions.

        Args:
            runs: The runs to execute.
            readout: Called on chunks of rows as `readout(log_probs, *extras)`, where `log_probs`
                is [rows, d_vocab]. It must return one entry per row.
            *extras: Further arguments for `readout`, each with one row per read position.
            progress_callback: Called with the number of runs in each completed batch.

        Returns:
            The results of `readout` as a CPU tensor [reads, ...], in input order.
        """
        results = []
        for batch in self.stream(runs):
            batch_extras = [extra[batch.reads] for extra in extras]
            values = self.unembed(batch.captured[self.final], readout, *batch_extras).cpu()
            results.append((batch.reads, values))
            if progress_callback is not None:
                progress_callback(batch.run_count)
        return _concatenate_in_order(results)

    @retry_on_oom
    def unembed(self, states: Tensor, readout: Readout, *extras: Tensor) -> Tensor:
        """Apply the final norm, the unembedding and then `readout` to residual stream activations.

        Args:
            states: Activations of the `final` site, as [rows, ..., d_model].
            readout: Called on chunks of rows as `readout(log_probs, *extras)`, where `log_probs`
                is [rows, ..., d_vocab]. It is called again after an out-of-memory error.
            *extras: Further arguments for `readout`, with the same rows as `states`.

        Returns:
            The results of `readout`, concatenated along the rows.
        """
        self._validate_no_readout_hooks()
        inner_shape = states.shape[1:-1]
        d_vocab = self.network.cfg.d_vocab

        def count_rows(logit_count: int) -> int:
            return max(1, scale_batch_size(logit_count // d_vocab) // inner_shape.numel())

        profile = get_device_profile(states.device)
        chunk_row_count = count_rows(profile.logit_chunk_size)
        readout_row_count = count_rows(profile.readout_chunk_size)
        results = []
        with torch.set_grad_enabled(states.requires_grad):
            normalized = self.network.apply_final_norm(states.flatten(0, -2))
            lm_head = LMHead(normalized, self.network.unembedding, self.network.logit_softcap)
            logit_chunks = (
                logits.view(-1, *inner_shape, d_vocab)
                for logits in lm_head.iterate_chunks(chunk_row_count * inner_shape.numel())
            )
            extra_chunks = [extra.split(chunk_row_count) for extra in extras]
            for chunk in zip(logit_chunks, *extra_chunks, strict=True):
                parts = [tensor.split(readout_row_count) for tensor in chunk]
                for logits, *extra_parts in zip(*parts, strict=True):
                    arguments = [extra.to(logits.device) for extra in extra_parts]
                    results.append(readout(logits.log_softmax(-1), *arguments))
        return self._validate_finite(torch.cat(results))

    def predict(
        self, batch: BatchOutput, targets: Tensor, compute_top1: bool = True
    ) -> Predictions:
        """Score one target token per read position, without materializing all logits.

        If `batch` has an autograd graph, also backpropagate the summed negative log-likelihood.

        Args:
            batch: A batch output in which the `final` site was captured.
            targets: Token ids [reads], one for each row of `batch`.
            compute_top1: Whether to compute `is_top1`. Otherwise it is all False, which is faster.

        Returns:
            The `log_probs` and `is_top1` of the targets.
        """
        self._validate_no_readout_hooks()
        _, unique_rows, state_indices = np.unique(
            batch.nodes, return_index=True, return_inverse=True
        )
        residual = batch.captured[self.final]
        with torch.set_grad_enabled(residual.requires_grad):
            unique_states = residual.index_select(
                0, torch.from_numpy(unique_rows).to(residual.device)
            )
            predictions = compute_predictions(
                self.network, unique_states, torch.from_numpy(state_indices), targets, compute_top1
            )
        self._validate_finite(predictions.log_probs)
        return predictions

    def _run_batch(self, batch: BatchPlan, sites: Sequence[Site], grad: bool) -> BatchOutput:
        """Run `batch` as a prefix tree, or through the bridge if the user modified the model."""
        with torch.set_grad_enabled(grad):
            if batch.run_count == 1 and self.network.has_user_modifications:
                captured, nodes = run_through_bridge(self.network, batch.runs, sites)
            else:
                captured = run_prefix_tree(self.network, batch.tree, sites)
                nodes = batch.tree.read_nodes
        for activations in captured.values():
            self._validate_finite(activations)
        return BatchOutput(batch.run_count, batch.reads, captured, nodes)

    def _describe_oom(self, batch: BatchPlan) -> str:
        return (
            f"{self.network.name} ran out of memory on one text of "
            f"{len(batch.runs[0].tokens):,} tokens. Shorten it, or free GPU memory."
        )

    def _validate_no_readout_hooks(self) -> None:
        """Raise `InputError` for a user hook after the last block, which would never be called."""
        if find_user_hooks(self.network.readout_modules):
            raise InputError(
                "Analyses do not support a hook after the last block, because they unembed only "
                f"the read positions. Move it to {self.final.hook_name}, or remove it."
            )

    def _validate_finite(self, values: Tensor) -> Tensor:
        """Return `values`, or raise `InputError` if they contain NaN or infinity."""
        if not values.isfinite().all():
            dtype = self.network.embedding.dtype
            hint = "Check its weights and hooks."
            if is_half_precision(dtype):
                hint = 'Use `dtype="float32"`.'
            raise InputError(
                f"{self.network.name} gave a non-finite value in {format_dtype(dtype)}. {hint}"
            )
        return values


def _concatenate_in_order(results: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Concatenate (read indices, values) pairs, and sort the values by read index."""
    if not results:
        raise InputError("`runs` is empty.")
    reads, values = zip(*results, strict=True)
    return torch.cat(values)[torch.cat(reads).argsort()]
