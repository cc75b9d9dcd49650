"""Adding up the ranks' gradients, in buckets that leave while the last backward pass still runs.

Paddle's own reducer would hang if one rank made no backward pass. Here every rank sends every bucket, in one order:
during its pass where it can, and otherwise afterwards. A bucket takes the gradients away from their parameters, so
there is never a second copy of them all.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from ..paddle_internals import ops
from ..paddle_internals.collectives import on_collectives
from ..paddle_internals.gradients import (
    give_gradient,
    gradient_dtype,
    gradient_of,
    multiply_gradient,
    outside_auto_cast,
    take_gradient,
)
from ..paddle_internals.listening import on_gradient
from ..paddle_internals.optimizers import replaced

Parameters = list[paddle.Tensor]
_MOST_BYTES = 25 * 2**20
# A model has at least this many buckets, unless they would be so small that the time to start each counts.
_FEWEST_BUCKETS = 4
_LEAST_BYTES = 2**18


class Settled(NamedTuple):
    """What the flags have shown: of any parameter on any rank."""

    has_gradients: bool
    has_unused: bool
    has_late_parts: bool


class GradientBuckets:
    """The buckets of one list of parameters. Which one is in which never changes, so neither does any rounding.

    Args:
        parameters: In the model's order.
        may_overlap: False if the backward pass has collectives of its own. A rank may send a bucket earlier than
            another, and the two kinds would then meet in different orders. Those that Python code makes are noticed.
    """

    _factor: paddle.Tensor
    _before_sending: Callable[[Parameters], None]

    def __init__(self, parameters: Parameters, may_overlap: bool) -> None:
        self.parameters = parameters
        self.dtypes = list(map(gradient_dtype, parameters))
        self._buckets = _in_buckets(parameters, self.dtypes)
        self._bucket_of = {id(parameter): index for index, bucket in enumerate(self._buckets) for parameter in bucket}
        self._may_overlap = may_overlap
        # The buckets that all passes of the last update filled. They go first, and only they go during the pass.
        self._early: list[int] = []
        # How often one pass has added to each gradient: in this pass, and at most. Under `recompute` it is not once.
        self._additions: Counter[int] = Counter()
        self._most_additions: Counter[int] = Counter()
        self._missing: list[int] = []
        self._sendable: deque[int] = deque()
        self._sent: dict[int, tuple[paddle.Tensor, Any]] = {}
        self._is_sending = False
        self._used: set[int] = set()
        self._late: dict[int, paddle.Tensor] = {}
        for parameter in parameters if may_overlap else ():
            on_gradient(parameter, self)

    def start(self, factor: paddle.Tensor, before_sending: Callable[[Parameters], None]) -> None:
        """Call this before the last pass. `factor` brings this rank's gradients to the unit that all ranks share."""
        self._factor = factor
        self._before_sending = before_sending
        self._sendable = deque(self._early)
        self._sent = {}
        self._used = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Put this around each backward pass."""
        self._additions = Counter()
        self._missing = list(map(len, self._buckets))
        try:
            with on_collectives(self._saw_collective):
                yield
        finally:
            self._sendable.clear()
            self._most_additions |= self._additions
            self._missing = []

    def _saw_collective(self) -> None:
        self._may_overlap &= self._is_sending

    def saw_gradient(self, parameter_id: int) -> None:
        if not self._missing:
            return
        self._additions[parameter_id] += 1
        if self._additions[parameter_id] == self._most_additions[parameter_id]:
            self._missing[self._bucket_of[parameter_id]] -= 1
        while self._sendable and not self._missing[self._sendable[0]]:
            with paddle.no_grad(), outside_auto_cast(), replaced(self, {"_is_sending": True}):
                self._send(self._sendable.popleft())

    def finish(self) -> list[paddle.Tensor]:
        """Send the other buckets, and give each parameter the sum. Return the flags for `settle`, on the device."""
        if not self._buckets:
            return []
        last = len(self._buckets) - 1
        for index in dict.fromkeys([*self._early, *range(last)]):
            if index not in self._sent:
                self._send(index)
        self._take_late_gradients()
        self._before_sending(self._buckets[last])  # It may give gradients, which the flags must count.
        flags = self._flags()
        self._send(last, flags)
        for index in list(self._sent)[:-1]:
            self._receive(index)
        return self._receive(last, len(flags))

    def settle(self, flags: Sequence[float]) -> Settled:
        """Act on the flags of all ranks."""
        count = len(self.parameters)
        is_used, is_late, was_missed = flags[:count], flags[count : 2 * count], flags[2 * count :]
        self._early = [index for index, flag in enumerate(was_missed) if not flag]
        for parameter, has_gradient, has_late_part in zip(self.parameters, is_used, is_late):
            if has_late_part:
                self._add_late_part(parameter)
            elif not has_gradient:
                take_gradient(parameter)
        return Settled(any(is_used) or any(is_late), not all(is_used), any(is_late))

    def _send(self, index: int, flags: Sequence[bool] = ()) -> None:
        bucket = self._buckets[index]
        self._before_sending(bucket)
        dtype = _sent_dtype(bucket[0])
        vector = ops.joined([self._taken(parameter) for parameter in bucket], dtype)
        multiply_gradient(vector, self._factor)
        if flags:
            vector = ops.joined([vector, ops.uploaded(flags, vector, "float32")], dtype)
        self._sent[index] = vector, dist.all_reduce(vector, sync_op=False)

    def _taken(self, parameter: paddle.Tensor) -> paddle.Tensor:
        gradient = take_gradient(parameter)
        if gradient is None:
            return ops.filled(parameter, 0)
        self._used.add(id(parameter))
        return gradient

    def _take_late_gradients(self) -> None:
        """A pass that adds to a gradient more often than any before it may do so after the bucket has left."""
        taken = {id(parameter): take_gradient(parameter) for index in self._sent for parameter in self._buckets[index]}
        self._late = {key: gradient for key, gradient in taken.items() if gradient is not None}

    def _flags(self) -> list[bool]:
        """Say which parameters have a gradient, which a late part of it, and which buckets the pass has not filled."""
        is_used = [id(parameter) in self._used or gradient_of(parameter) is not None for parameter in self.parameters]
        is_late = [id(parameter) in self._late for parameter in self.parameters]
        was_missed = [not (self._may_overlap and self._was_filled(bucket)) for bucket in self._buckets[:-1]]
        return [*is_used, *is_late, *was_missed]

    def _was_filled(self, bucket: Parameters) -> bool:
        """Say whether the last pass has reached all of the bucket. A rank that made no pass has no objection."""
        return not self._additions or all(self._additions[id(parameter)] for parameter in bucket)

    def _receive(self, index: int, flag_count: int = 0) -> list[paddle.Tensor]:
        """Give the bucket's parameters their gradients, and return the flags after them, if there are any."""
        bucket = self._buckets[index]
        vector, task = self._sent.pop(index)
        task.wait()  # On a GPU, only the stream waits.
        shapes = [parameter.shape for parameter in bucket]
        parts = ops.divided(
            ops.cast(vector, gradient_dtype(bucket[0])), [*shapes, [flag_count]] if flag_count else shapes
        )
        for parameter, gradient in zip(bucket, parts):
            give_gradient(parameter, gradient)
        return parts[len(bucket) :]

    def _add_late_part(self, parameter: paddle.Tensor) -> None:
        late = self._late.pop(id(parameter), None)
        part = ops.cast(ops.filled(parameter, 0) if late is None else late, _sent_dtype(parameter))
        multiply_gradient(part, self._factor)
        dist.all_reduce(part)
        total = ops.cast(gradient_of(parameter), _sent_dtype(parameter)) + part
        give_gradient(parameter, ops.cast(total, gradient_dtype(parameter)))


def _sent_dtype(parameter: paddle.Tensor) -> str:
    """Gloo cannot add up 16-bit numbers."""
    dtype = gradient_dtype(parameter)
    return "float32" if dtype in ("float16", "bfloat16") and parameter.place.is_cpu_place() else dtype


def _in_buckets(parameters: Parameters, dtypes: Sequence[str]) -> list[Parameters]:
    """Fill buckets of one dtype each, in the order in which a backward pass usually completes them."""
    sizes = [math.prod(parameter.shape) * parameter.element_size() for parameter in parameters]
    limit = min(max(sum(sizes) // _FEWEST_BUCKETS, _LEAST_BYTES), _MOST_BYTES)
    complete = []
    filling: dict[str, tuple[Parameters, int]] = {}
    for parameter, dtype, size in zip(parameters[::-1], dtypes[::-1], sizes[::-1]):
        bucket, filled = filling.pop(dtype, ([], 0))
        if bucket and filled + size > limit:
            complete.append(bucket)
            bucket = []
            filled = 0
        bucket.append(parameter)
        filling[dtype] = bucket, filled + size
    return [*complete, *(bucket for bucket, _ in filling.values())]
