"""Recover from GPU out-of-memory (OOM) errors by repeating the work in smaller batches.

`retry_on_oom` restarts a function that sizes its own batches. `map_with_oom_splitting` splits
batches that were planned in advance, and so keeps the results that it has already yielded.
"""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Protocol, Self

import torch

from interp_audit.errors import InputError
from interp_audit.progress import ProgressCallback

_BATCH_SIZE_DIVISORS = (1, 4, 16, 64, 256)
_batch_size_divisor = ContextVar("batch_size_divisor", default=1)


class InsufficientMemoryError(InputError):
    """The smallest possible batch does not fit in the device's memory."""


class SplittableBatch(Protocol):
    @property
    def run_count(self) -> int: ...

    def split_in_half(self) -> Sequence[Self]: ...


class _OutOfMemory:
    """The result of a call that raised `torch.OutOfMemoryError`."""


def _try_call[R](function: Callable[[], R]) -> R | _OutOfMemory:
    """Call `function`. If it runs out of memory, free its tensors and return `_OutOfMemory`."""
    try:
        return function()
    except torch.OutOfMemoryError:
        pass  # the traceback references the tensors, so collect them after this block
    gc.collect()
    return _OutOfMemory()


def scale_batch_size(default_size: int) -> int:
    """Return `default_size`, reduced while `retry_on_oom` is retrying. The minimum is 1."""
    return max(1, default_size // _batch_size_divisor.get())


def retry_on_oom[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` so that an OOM error restarts it with a quarter of the batch size.

    `function` must size its batches with `scale_batch_size`, and must be safe to restart.
    """

    @wraps(function)
    def call_with_retries(*arguments: P.args, **keywords: P.kwargs) -> R:
        outer_divisor = _batch_size_divisor.get()
        for divisor in _BATCH_SIZE_DIVISORS:
            if divisor < outer_divisor:
                continue
            with _batch_size_divisor.set(divisor):
                result = _try_call(partial(function, *arguments, **keywords))
            if not isinstance(result, _OutOfMemory):
                return result
        raise InsufficientMemoryError(
            "The GPU ran out of memory, even with the smallest batches. Free GPU memory, shorten "
            'the texts, or use `device="cpu"`.'
        )

    return call_with_retries


def map_with_oom_splitting[B: SplittableBatch, R](
    function: Callable[[B], R], batches: Iterable[B], describe_failure: Callable[[B], str]
) -> Iterator[R]:
    """Yield `function(batch)` for each batch, splitting a batch in half after an OOM error.

    Later batches of at least that size are split in advance. If a batch with a single run fails,
    raise `InsufficientMemoryError` with the message `describe_failure(batch)`.
    """
    failed_run_count = math.inf
    for planned_batch in batches:
        pending = [planned_batch]
        while pending:
            batch = pending.pop()
            if batch.run_count >= failed_run_count:
                pending.extend(reversed(batch.split_in_half()))
                continue
            result = _try_call(partial(function, batch))
            if not isinstance(result, _OutOfMemory):
                yield result
            elif batch.run_count == 1:
                raise InsufficientMemoryError(describe_failure(batch))
            else:
                failed_run_count = batch.run_count
                pending.append(batch)


@contextmanager
def rewind_progress_on_oom(progress_callback: ProgressCallback) -> Iterator[ProgressCallback]:
    """Wrap `progress_callback`, and subtract this attempt's steps if it runs out of memory."""
    step_count = 0

    def count_steps(steps: int) -> None:
        nonlocal step_count
        step_count += steps
        progress_callback(steps)

    try:
        yield count_steps
    except torch.OutOfMemoryError:
        progress_callback(-step_count)
        raise
