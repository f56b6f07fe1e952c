"""Group runs into batches that share prefixes and stay within a memory budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from interp_audit.hooks.bridge_adapter import BridgeAdapter
from interp_audit.hooks.engine.oom_retry import InsufficientMemoryError, scale_batch_size
from interp_audit.hooks.engine.tree_backend import choose_tile_width
from interp_audit.hooks.interventions import Run, Site, Tokens
from interp_audit.models.device_profile import get_device_profile
from interp_audit.models.devices import get_free_memory
from interp_audit.models.dtypes import get_compute_dtype
from interp_audit.models.tokenizer import count_common_prefix

_SATURATING_D_MODEL = 384  # a narrower model needs more tokens to saturate the device
_MAX_TOKEN_MULTIPLIER = 4
# Every batch of a patching sweep repeats the unpatched sequence, so those batches are larger.
_SEQUENCES_PER_PATCHED_BATCH = 16


@dataclass(frozen=True)
class BatchPlanner:
    network: BridgeAdapter
    sites: Sequence[Site]  # the captured sites
    grad: bool  # whether the autograd graph is retained
    memory: int | None  # bytes of activations per batch; None selects the device's default

    def iterate_batches(self, runs: Sequence[Run]) -> Iterator[list[int]]:
        """Yield each batch's indices into `runs`, sorted so that common prefixes are adjacent.

        A run is never split, so a batch of one run may exceed the budget.
        """
        profile = get_device_profile(self.network.embedding.device)
        free_bytes = min(map(get_free_memory, self.network.devices))
        budget_bytes = self.memory or min(profile.default_batch_bytes, free_bytes // 2)
        self._validate_sequence_fits(max(map(_get_max_sequence_length, runs)), free_bytes)

        has_patches = any(run.replace for run in runs)
        width_ratio = _SATURATING_D_MODEL // self.network.cfg.d_model
        token_multiplier = min(max(width_ratio, 1), _MAX_TOKEN_MULTIPLIER)

        @cache
        def compute_max_node_count(max_length: int) -> int:
            target_count = profile.saturating_token_count * token_multiplier
            if has_patches:
                target_count = max(2 * target_count, _SEQUENCES_PER_PATCHED_BATCH * max_length)
            affordable_count = budget_bytes // self._estimate_bytes_per_token(max_length)
            return scale_batch_size(min(target_count, affordable_count))

        batch = _BatchBuilder()
        for index in sorted(range(len(runs)), key=lambda index: runs[index].tokens):
            run = runs[index]
            max_length = max(batch.max_length, _get_max_sequence_length(run))
            new_node_count = batch.count_new_nodes(run)
            if (
                batch.run_indices
                and new_node_count > 0
                and batch.node_count + new_node_count > compute_max_node_count(max_length)
            ):
                yield batch.run_indices
                batch = _BatchBuilder()
            batch.add_run(index, run)
        yield batch.run_indices

    def _validate_sequence_fits(self, length: int, free_bytes: int) -> None:
        required_bytes = length * self._estimate_bytes_per_token(length)
        if required_bytes > free_bytes:
            raise InsufficientMemoryError(
                f"A text of {length:,} tokens needs about {required_bytes / 2**30:.1f} GiB on "
                f"{self.network.name}, but {free_bytes / 2**30:.1f} GiB is free. Shorten or "
                "split it."
            )

    def _estimate_bytes_per_token(self, max_length: int) -> int:
        """Overestimate a token's activation memory in one block, or with `grad` in all blocks."""
        cfg = self.network.cfg
        tile_width = choose_tile_width(max_length)
        key_count = max_length + tile_width
        d_attention = cfg.n_heads * cfg.d_head
        element_count = 8 * max(cfg.d_model, d_attention) + 4 * cfg.d_mlp
        if self.grad:
            # Attention processes a few tiles at a time, but the graph retains the scores, keys
            # and values of all of them.
            score_copies = 3 if self.network.block_config.attention_softcap else 1
            element_count += score_copies * cfg.n_heads * key_count
            element_count += 2 * d_attention * key_count // tile_width
            element_count *= cfg.n_layers
        else:
            element_count += key_count // 4
        for site in self.sites:
            element_count += cfg.d_mlp if site.kind in ("mlp_pre", "mlp_post") else cfg.d_model
        return element_count * get_compute_dtype(self.network.embedding.dtype).itemsize


class _BatchBuilder:
    """Collects runs in sorted order, and estimates the node count of their prefix tree."""

    def __init__(self) -> None:
        self.run_indices: list[int] = []
        self.node_count = 0
        self.max_length = 0
        self._previous_tokens: Tokens = ()
        self._donor_lengths: dict[Tokens, int] = {}

    def count_new_nodes(self, run: Run) -> int:
        """Estimate how many nodes `run` and its source prompts would add to the tree."""
        length = len(run.tokens)
        count = 0
        if run.tokens != self._previous_tokens:
            count = length - count_common_prefix(run.tokens, self._previous_tokens)
        if run.replace:
            branch_length = length - min(patch.position % length for patch in run.replace)
            count += max(branch_length, length // 32)  # building the tree also costs a full row
        for patch in run.replace:
            count += max(0, patch.donor_length - self._donor_lengths.get(patch.donor, 0))
        return count

    def add_run(self, index: int, run: Run) -> None:
        self.node_count += self.count_new_nodes(run)
        self.max_length = max(self.max_length, _get_max_sequence_length(run))
        self.run_indices.append(index)
        self._previous_tokens = run.tokens
        for patch in run.replace:
            previous_length = self._donor_lengths.get(patch.donor, 0)
            self._donor_lengths[patch.donor] = max(previous_length, patch.donor_length)


def _get_max_sequence_length(run: Run) -> int:
    """Return the length of the longest among the run's tokens and its source prompts."""
    return max([len(run.tokens), *(len(patch.donor) for patch in run.replace)])
