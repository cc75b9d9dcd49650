"""What the `Updater` asks of each optimizer, whether that is Paddle's or ours."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle

from ...paddle_internals.optimizers import Gradients
from ..settings.table import Row, Table
from ..state import Commit, TensorState

if TYPE_CHECKING:
    from ..average import Average


class Applied(NamedTuple):
    """What the next update applies to one parameter. `arguments` are those that its row sets or implies."""

    rule_name: str
    rate: float
    decay: float
    arguments: Mapping[str, Any]


class Extras(NamedTuple):
    """The work that a member may do within its own update, to save a pass over the memory."""

    clip: Any = None
    known_norm: float | None = None
    average: Average | None = None


class Member:
    """Updates the parameters of one optimizer, and keeps their state."""

    # Whether the member's own state holds an average of the weights.
    keeps_average = False
    # Whether a gradient of zeros would move a weight, so that clearing must remove the gradients.
    drops_gradients = False

    def __init__(self, optimizer: Any, table: Table) -> None:
        self.optimizer = optimizer
        self.table = table

    def select(self, gradients: Gradients, clip: Any) -> Gradients:
        """Return the gradients that take part in the update, dense where they must be. This may refuse them."""
        raise NotImplementedError

    def applies_clip(self, clip: Any, gradients: Gradients) -> bool:
        """Say whether `prepare` can take this clip among its `Extras`."""
        raise NotImplementedError

    def prepare(self, gradients: Gradients, extras: Extras) -> Commit:
        """Check an update. The weights stay as they are until the result is called."""
        raise NotImplementedError

    def applied_to(self, row: Row) -> Applied:
        raise NotImplementedError

    def shared_arguments(self, attributes: Mapping[str, str]) -> dict[str, Any]:
        """Return the optimizer's own values for the keys of `attributes`, which is its `Traits.arguments`."""
        raise NotImplementedError

    def master_of(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        """Return the master weight, with all that others have written to the parameter."""
        raise NotImplementedError

    def flat_state(self) -> dict[str, Any]:
        """Return the state under Paddle's keys, with that of the scheduler."""
        raise NotImplementedError

    def stage(self, saved: TensorState) -> Commit:
        """Check a state. Nothing changes until the result is called."""
        raise NotImplementedError

    def stage_plain_values(self, saved: Mapping[str, Any]) -> Commit:
        """Check the values of a state that are no tensors. Call the result after that of `stage`."""
        raise NotImplementedError

    def state_tensors(self) -> Iterable[paddle.Tensor]:
        """Return the tensors whose generated names are in the keys of `flat_state`."""
        raise NotImplementedError

    def load_lazily(self, flat_state: Mapping[str, Any]) -> bool:
        """Load a state in the optimizer's own way if it has one that fits, and say whether it had."""
        return False

    def squares_of(self, gradients: Gradients) -> list[paddle.Tensor] | None:
        """Return tensors that add up to the squared norm of all, if the member has a faster way than Paddle's ops."""
        return None

    def refuse_splits(self, are_sliced: bool) -> None:
        """Raise, alike on all ranks, if the optimizer cannot work on parts of tensors."""

    def saw_clear(self) -> None:
        """Hear that the gradients have been cleared in a way that passes no hook."""

    def set_trial(self, is_on_trial: bool) -> None:
        """Hear that `find_lr` starts or ends, with its own scheduler and a copy of the state."""
