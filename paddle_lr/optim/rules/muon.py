"""`Muon`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.settings import DECAY
from ...paddle_internals.sharding import may_be_sliced
from ..engine.buckets import Bucket
from ..engine.fused import FusedStep
from ..engine.parameter_state import ParameterState
from ..engine.rule import Numbers, Rule
from ..kernels.arguments import Shared
from ..members.base import Applied, Extras
from ..members.rule import Overrides, RuleMember
from ..members.rule_optimizer import RuleOptimizer
from ..settings.matrices import Role, role_by_name
from ..settings.table import Row, Table
from ..state import COMPACT_UPDATES, MASTER, Commit, TensorState
from . import adamw, orthogonal
from .orthogonal import Coefficients


def _advance(_: Numbers, *, shape: list[int], is_stack: bool, **given: Any) -> tuple[Coefficients, Numbers]:
    # A Linear stores [in, out], and a convolution [out, in, ...].
    if len(shape) == 2 or is_stack:
        inputs, outputs = shape[-2:]
    else:
        inputs = math.prod(shape[1:])
        outputs = shape[0]
    if given["adjust_lr"] == "original":
        scale = math.sqrt(max(1, outputs / inputs))
    else:
        scale = 0.2 * math.sqrt(max(inputs, outputs))
    momentum = given["momentum"]
    coefficients = Coefficients(
        rate=1.0,
        momentum=momentum,
        momentum_share=momentum if given["nesterov"] else 1.0,
        gradient_share=1 - momentum if given["nesterov"] else 0.0,
        adapts=not is_stack,
        ns_steps=given["ns_steps"],
        is_stack=is_stack,
        step_size=given["rate"] * scale,
        kept_share=1 - given["rate"] * given[DECAY],
    )
    return coefficients, ()


def _advance_adamw(numbers: Numbers, **given: Any) -> tuple[Any, Numbers]:
    given["beta1"] = given["adam_beta1"]
    given["next_beta1"] = given["adam_beta1"]
    given["beta2"] = given["adam_beta2"]
    given["epsilon"] = given["adam_epsilon"]
    return adamw.advance(numbers, **given)


_MATRICES = Rule(orthogonal.DIRECTION, _advance)
_OTHERS = replace(adamw.RULE, advance=_advance_adamw)


class MuonMember(RuleMember):
    rule = _OTHERS
    group_arguments = ("momentum", "ns_steps", "orthogonalize", "adam_beta1", "adam_beta2", "adam_epsilon")
    special_checks: ClassVar = {"momentum": values.below_one}

    def __init__(self, optimizer: Any, table: Table, arguments: dict[str, Any], *options: bool) -> None:
        super().__init__(optimizer, table, arguments, *options)
        # A builder replaces these by what the model tells.
        self.roles: dict[paddle.Tensor, Role] = {}

    def rule_for(self, parameter: paddle.Tensor) -> Rule:
        is_hidden = self._written_choice(parameter)
        if is_hidden is None:
            is_hidden = self._role_of(parameter).is_hidden
        return _MATRICES if is_hidden else _OTHERS

    def _written_choice(self, parameter: paddle.Tensor) -> bool | None:
        """Return what the parameter's group says. A vector has no choice."""
        return self.argument_of(parameter, "orthogonalize") if parameter.ndim > 1 else False

    def _role_of(self, parameter: paddle.Tensor) -> Role:
        if parameter not in self.roles:
            self.roles[parameter] = role_by_name(parameter)
        return self.roles[parameter]

    def overrides(self, parameter: paddle.Tensor) -> Overrides:
        return (("is_stack", parameter.ndim == 3 and self._role_of(parameter).is_stack),)

    def applied_to(self, row: Row) -> Applied:
        applied = super().applied_to(row)
        if self.rule_for(row.parameter) is _MATRICES:
            return applied
        return applied._replace(rule_name="AdamW", arguments={**applied.arguments, "orthogonalize": False})

    def stage(self, saved: TensorState) -> Commit:
        """Check a saved state. Unless its group says otherwise, a tensor keeps the rule whose state it has."""
        saved = {self.splits.whole(tensor): slots for tensor, slots in saved.items()}
        roles = dict(self.roles)
        states = dict(self.states)
        for parameter in saved.keys() & states.keys():
            if self._written_choice(parameter) is None and saved[parameter].keys() - {MASTER, COMPACT_UPDATES}:
                is_hidden = "momentum" in saved[parameter]
                role = self._role_of(parameter)
                roles[parameter] = Role(is_hidden, is_stack=role.is_hidden and role.is_stack)
                states[parameter] = ParameterState(parameter, _MATRICES if is_hidden else _OTHERS, self.is_compact)
        load = self.stage_into(states, saved)

        def commit() -> None:
            self.roles = roles
            load()

        return commit

    def bucket_key(self, state: ParameterState) -> Any:
        return super().bucket_key(state), state.rule is _MATRICES and tuple(state.whole.shape)

    def run(self, buckets: Sequence[Bucket], kernels: FusedStep | None, shared: Shared) -> None:
        super().run([bucket for bucket in buckets if bucket.states[0].rule is not _MATRICES], kernels, shared)
        for bucket in buckets:
            if bucket.states[0].rule is _MATRICES:
                orthogonal.step(bucket, self._dtype_for(bucket.states[0]), kernels, shared)

    def check(self, bucket: Bucket, extras: Extras) -> None:
        state = bucket.states[0]
        dtype = self.arguments["ns_dtype"]
        if dtype in ("float16", "bfloat16") and state.parameter.place.is_cpu_place():
            raise ValueError(f"Paddle cannot multiply {dtype} matrices on the CPU; remove ns_dtype")
        if self.is_fused and state.rule is _MATRICES:
            orthogonal.prove(bucket, self._dtype_for(state), has_average=extras.average is not None)
        else:
            super().check(bucket, extras)

    def refuse_splits(self, are_sliced: bool) -> None:
        for parameter in self.parameters:
            is_split = getattr(parameter, "is_distributed", False) or (are_sliced and may_be_sliced(parameter))
            if not is_split or parameter.stop_gradient or self.table.settings_of(parameter).is_frozen:
                continue
            if self.rule_for(parameter) is _MATRICES:
                raise ValueError(
                    f"Muon needs the whole of {self.table.name_of(parameter)}, but the ranks divide it. Give it a "
                    "group with `orthogonalize: false`, or shard whole tensors: without split_param, or at the level "
                    "os_g"
                )

    def _dtype_for(self, state: ParameterState) -> str:
        place = state.parameter.place
        real = state.layout.real
        is_fast = place.is_gpu_place() and paddle.device.cuda.get_device_capability(place.gpu_device_id())[0] >= 8
        return self.arguments["ns_dtype"] or ("bfloat16" if is_fast and real == "float32" else real)


class Muon(RuleOptimizer):
    """Momentum whose update of each matrix is made orthogonal (Jordan et al., 2024; Liu et al., 2025).

        m = momentum * m + (1 - momentum) * g
        X = the Newton-Schulz iteration of m, or with `nesterov` of momentum * m + (1 - momentum) * g
        w = (1 - lr * weight_decay) * w - lr * k * X

    Vectors, embeddings, position tables and depthwise filters get AdamW, with the same learning rate and weight decay.
    A group's `orthogonalize` overrules that for matrices. In a section, the output layer gets AdamW too; in Python, put
    it in a group with `"orthogonalize": False`. A stack of experts is orthogonalized one matrix at a time.

    Args:
        learning_rate: A number or a scheduler.
        momentum: The share of `m` that stays.
        parameters: Tensors, or groups of them.
        weight_decay: As in the formula.
        nesterov: As in the formula.
        ns_steps: The steps of the iteration.
        adjust_lr: `"match_rms_adamw"` sets k to 0.2 * sqrt(max(inputs, outputs)), so that AdamW's learning rate
            fits. `"original"` sets it to sqrt(max(1, outputs / inputs)).
        ns_dtype: The dtype of the iteration. By default bfloat16 on a GPU that is fast at it, and else float32.
        adam_beta1: AdamW's `beta1`.
        adam_beta2: AdamW's `beta2`.
        adam_epsilon: AdamW's `epsilon`.
        grad_clip: One of Paddle's gradient clips.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        fused: Use Numba or CUDA for all but the products of matrices, also for the tensors that get AdamW.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.
        name: As in Paddle.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 2))
        >>> optimizer, _ = paddle_lr.from_config({"OPTIMIZER": {"name": "Muon", "learning_rate": 1e-3}}, model)
        >>> [row.optimizer for row in paddle_lr.describe(optimizer).values()]
        ['Muon', 'AdamW', 'AdamW', 'AdamW']
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        momentum: float = 0.95,
        parameters: Iterable[Any] | None = None,
        weight_decay: float = 0.1,
        *,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr: str = "match_rms_adamw",
        ns_dtype: str | None = None,
        adam_beta1: float = 0.9,
        adam_beta2: float = 0.999,
        adam_epsilon: float = 1e-8,
        grad_clip: Any = None,
        multi_precision: bool = True,
        fused: bool = False,
        compact: bool = False,
        name: str | None = None,
    ) -> None:
        arguments = {
            "momentum": momentum,
            DECAY: weight_decay,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "ns_dtype": ns_dtype,
            "adjust_lr": adjust_lr,
            "adam_beta1": adam_beta1,
            "adam_beta2": adam_beta2,
            "adam_epsilon": adam_epsilon,
        }
        super().__init__(
            MuonMember, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )
