"""Float32 master weights in Paddle's optimizers, and in those of users."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from ...paddle_internals import accumulators
from ...paddle_internals.dtypes import is_half
from ...paddle_internals.ops import widened
from ...paddle_internals.optimizers import Gradients, masters_of, state_of_master
from ...paddle_internals.sharding import local_tensor
from ..settings.table import Table
from ..writes import Edits


class MasterWeights:
    """Keeps each master in line with its weight, and updates it where the optimizer's own op would not.

    Paddle's ops on a CPU ignore a master or refuse 16 bits, and a user's update knows of none. For those, the
    parameter is its master while the op runs. The methods take the optimizer, because a load works on a copy of it.
    """

    def __init__(self, table: Table, class_knows_them: bool, overrides_op: bool) -> None:
        self._table = table
        self._class_knows_them = class_knows_them
        self._op_knows_them = class_knows_them and not overrides_op
        self._edits: dict[str, Edits] = {}

    def forget_edits(self) -> None:
        """Call this after a load, since the loaded masters may be of other weights."""
        self._edits.clear()

    def current(self, optimizer: Any, tensor: paddle.Tensor) -> paddle.Tensor | None:
        """Return the master of a parameter or a slice, with all that was written to that since the last update."""
        master = masters_of(optimizer).get(tensor.name)
        if master is not None and local_tensor(master).shape == local_tensor(tensor).shape and is_half(tensor):
            self._edits_of(tensor).update_master(local_tensor(master), local_tensor(tensor))
        return master

    def _edits_of(self, tensor: paddle.Tensor) -> Edits:
        name = tensor.name
        if name not in self._edits:
            self._edits[name] = Edits(self._table.parameter_for(tensor))
        return self._edits[name]

    @contextmanager
    def updating(self, optimizer: Any, gradients: Gradients) -> Iterator[None]:
        """Take up the writes of others before an update, and count none of the update's own."""
        for tensor, _ in gradients:
            self.current(optimizer, tensor)
        yield
        masters = masters_of(optimizer)
        for tensor, _ in gradients:
            if tensor.name in masters:
                self._edits_of(tensor).settle(local_tensor(tensor))

    @contextmanager
    def creating_state(self, optimizer: Any, parameters: list[paddle.Tensor]) -> Iterator[None]:
        """Give each 16-bit parameter a master, and have the block make its state in float32."""
        masters = masters_of(optimizer)
        new = [
            tensor for tensor in parameters if may_be_half(tensor) and tensor.name not in masters and is_half(tensor)
        ]
        for tensor in new:
            accumulators.add_master(optimizer, tensor, moves_state=self._class_knows_them)
        with_masters = [tensor for tensor in parameters if tensor.name in masters] if masters else []
        with ExitStack() as stack:
            for tensor in with_masters:
                if tensor.dtype == paddle.float32:  # The model has been cast back.
                    accumulators.drop_master(optimizer, tensor)
                elif not self._class_knows_them:
                    stack.enter_context(widened(tensor, self.current(optimizer, tensor), is_updated=False))
            yield
        for tensor in new:
            if tensor.place.is_cpu_place() and not tensor.is_dist():
                accumulators.widen_state(optimizer, masters[tensor.name])

    def needed_by_hand(self, optimizer: Any, parameter: paddle.Tensor) -> paddle.Tensor | None:
        """Return the parameter's master, unless it has none or the op updates that by itself."""
        master = self.current(optimizer, parameter)
        if parameter.is_dist() or (self._op_knows_them and not parameter.place.is_cpu_place()):
            return None
        return master

    @contextmanager
    def in_place_of(self, optimizer: Any, parameter: paddle.Tensor, master: paddle.Tensor) -> Iterator[None]:
        """Let the parameter be its master while an op updates it."""
        with ExitStack() as stack:
            stack.enter_context(widened(parameter, master, is_updated=True))
            if self._class_knows_them:
                stack.enter_context(state_of_master(optimizer, master))
            yield


def may_be_half(tensor: paddle.Tensor) -> bool:
    """Rule out most tensors, more quickly than by asking for the dtype."""
    return tensor.is_dist() or tensor.element_size() == 2
