"""What each class of optimizer can do. It is declared here, for the classes whose updates the tests have verified."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import paddle

from .members.rule import RuleMember
from .rules.adam import Adam
from .rules.adamw import AdamW, AdamWMember
from .rules.lamb import Lamb
from .rules.lars import LARS, LarsMember
from .rules.lion import Lion, LionMember
from .rules.muon import Muon, MuonMember
from .rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeMember
from .rules.sgd import SGD, Momentum
from .state import COMPACT_UPDATES, EMA_SLOTS

_STEPPING_METHODS = ("step", "minimize")
_UPDATING_METHODS = (*_STEPPING_METHODS, "_apply_optimize", "_append_optimize_op", "_create_param_lr")


@dataclass(frozen=True)
class Traits:
    """What a class of optimizer can do. The defaults are those of a class that we know nothing about.

    Attributes:
        arguments: What a group may set, and the attribute in which the optimizer keeps each.
        stricter_checks: The checks of arguments that take fewer values here than in other optimizers.
        decay_argument: The constructor's argument for the weight decay; None if the optimizer applies no decay.
        decay_attribute: Where it keeps a decoupled decay. Any other decay is added to the gradient.
        decays_in_op: Its op adds an L2 decay itself, and takes it from the parameter's regularizer.
        takes_sparse: Its op is right on a sparse gradient. Of Paddle's other ops, most abort the process; Momentum's
            and RMSProp's lose rows that are out of order, and Adam's corrects its bias for the wrong step.
        keeps_beta1_power: Its state has the product of the `beta1` of all updates, up to and with the next one.
        orthogonalizes: It is for hidden matrices, and gives other parameters AdamW.
        overrides_step: The class replaces `step` or `minimize`, so no other optimizer can step it.
        overrides_apply: The class replaces the method that gets all gradients, which it expects before their clip.
        overrides_op: The class replaces the update of one parameter, which may then know of no master weight.
        overrides_regularization: The class replaces how regularizers are applied, so no shortcut may skip that.
    """

    takes_groups: bool = False
    arguments: Mapping[str, str] = field(default_factory=dict)
    stricter_checks: Mapping[str, Any] = field(default_factory=dict)
    decay_argument: str | None = "weight_decay"
    decay_attribute: str | None = None
    decays_in_op: bool = False
    takes_l1: bool = True
    takes_sparse: bool = False
    keeps_beta1_power: bool = False
    orthogonalizes: bool = False
    follows_schedule: bool = True
    clips: bool = True
    overrides_step: bool = False
    overrides_apply: bool = False
    overrides_op: bool = False
    overrides_regularization: bool = False

    @property
    def is_decoupled(self) -> bool:
        return self.decay_attribute is not None


def _verified(*arguments: str, **attributes: str) -> Traits:
    return Traits(takes_groups=True, arguments={**{key: f"_{key}" for key in arguments}, **attributes})


_ADAM = ("beta1", "beta2", "epsilon")
_DECOUPLED = replace(_verified(*_ADAM), takes_l1=False, keeps_beta1_power=True)
_PADDLES = {
    "SGD": replace(_verified(), takes_sparse=True),
    "Momentum": replace(_verified("momentum", "rescale_grad"), decays_in_op=True),
    "Adam": replace(_verified(*_ADAM), keeps_beta1_power=True),
    "AdamW": replace(_DECOUPLED, decay_attribute="_weight_decay"),
    "Lamb": replace(_DECOUPLED, decay_argument="lamb_weight_decay", decay_attribute="_lamb_weight_decay"),
    "Adamax": replace(_verified(*_ADAM), keeps_beta1_power=True),
    "NAdam": _verified(*_ADAM, "momentum_decay"),
    "RAdam": _verified(*_ADAM),
    "RMSProp": _verified("rho", "epsilon", "momentum"),
    "Adagrad": replace(_verified("epsilon", initial_accumulator_value="initial_accumulator_value"), takes_sparse=True),
    "Adadelta": _verified("rho", "epsilon"),
    "ASGD": _verified(batch_num="_n"),
    # These two read their rate once. LBFGS takes a decay and a clip, and never reads them.
    "Rprop": Traits(follows_schedule=False),
    "LBFGS": Traits(decay_argument=None, follows_schedule=False, clips=False),
}
# Paddle 2.6 lacks some of them.
PADDLES = {
    getattr(paddle.optimizer, name): traits for name, traits in _PADDLES.items() if hasattr(paddle.optimizer, name)
}
# What `fused: true` puts in the place of Paddle's class.
FUSED = {getattr(paddle.optimizer, ours.__name__): ours for ours in (SGD, Momentum, Adam, AdamW, Lamb)}


def _of_rule(member_class: type[RuleMember], **traits: Any) -> Traits:
    verified = _verified(*member_class.group_arguments)
    return replace(verified, takes_l1=False, stricter_checks=member_class.special_checks, **traits)


# Declaring a class here also lets configs name it.
OURS = {
    LARS: _of_rule(LarsMember),
    Lion: _of_rule(LionMember, decay_attribute="weight_decay"),
    Muon: _of_rule(MuonMember, decay_attribute="weight_decay", orthogonalizes=True),
    ScheduleFreeAdamW: _of_rule(ScheduleFreeMember, decay_attribute="weight_decay"),
}
_KNOWN = {**PADDLES, **OURS, **{ours: PADDLES[paddles] for paddles, ours in FUSED.items()}}
# These slots are one number for a parameter, also where it has one element, or a rank has one of its elements.
NUMBER_SLOTS = {
    EMA_SLOTS[1],
    COMPACT_UPDATES,
    *(name for member_class in (AdamWMember, LarsMember, ScheduleFreeMember) for name in member_class.rule.numbers),
}


def traits_of(cls: type) -> Traits:
    """Return the traits of a class of optimizer.

    A subclass has those of its base. If it changes the update, it takes groups only by `takes_groups = True`.
    """
    if "declared_traits" in vars(cls):
        return vars(cls)["declared_traits"]
    base = next((ancestor for ancestor in cls.__mro__ if ancestor in _KNOWN), paddle.optimizer.Optimizer)
    traits = _KNOWN.get(base, Traits())
    subclasses = [ancestor for ancestor in cls.__mro__ if ancestor not in base.__mro__]
    added = {name for subclass in subclasses for name in vars(subclass)}
    is_inherited = traits.takes_groups and added.isdisjoint(_UPDATING_METHODS)
    takes_groups = traits.follows_schedule and bool(getattr(cls, "takes_groups", is_inherited))
    return replace(
        traits,
        takes_groups=takes_groups,
        takes_sparse=bool(getattr(cls, "takes_sparse", traits.takes_sparse and is_inherited)),
        overrides_step=not added.isdisjoint(_STEPPING_METHODS),
        overrides_apply="_apply_optimize" in added,
        overrides_op="_append_optimize_op" in added,
        overrides_regularization=not added.isdisjoint(("append_regularization_ops", "_create_regularization_of_grad")),
    )
