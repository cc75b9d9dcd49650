"""A section's groups on a model: which parameters each one gets, and what that means for the optimizer."""

from __future__ import annotations

import difflib
import fnmatch
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import paddle

from ..config.errors import Place, shown
from ..paddle_internals.overrides import Overrides, takes_rates
from .decay import Decay
from .group_rates import DEFAULT, SectionScheduler, globs_of, is_frozen, layer_decay_of, patterns_of

# `layers.3.`; or, in a model without such names, `layer_3.` and `block3.`.
_LAYER_NAMES = (re.compile(r"(|.*?\.)([0-9]+)(?:\.|$)"), re.compile(r"(.*?)([0-9]+)\."))


def override(
    optimizer: paddle.optimizer.Optimizer,
    overrides: Overrides,
    scheduler: Any,
    groups: Mapping[str, Mapping[str, Any]],
    place: Place,
    named: Mapping[str, paddle.Tensor],
    decay: Decay,
) -> None:
    """Without parameters in `named`, this checks what does not depend on a model."""
    if not takes_rates(type(optimizer)):
        raise place.error(f"{type(optimizer).__name__} updates in a way of its own, and cannot honour groups")
    overrides.rates = partial(_present_rates, scheduler)
    overrides.shares = dict.fromkeys(named.values(), (DEFAULT, 1.0))
    members_of = _members(groups, place, list(named)) if named else {}
    for name, group in groups.items():
        members, at = members_of.get(name, []), place.at(name)
        tensors = [named[member] for member in members]
        if is_frozen(group, at):
            overrides.frozen.update(tensors)
            continue
        decay.override_for_group(optimizer, overrides, tensors, group.get("weight_decay"), at.at("weight_decay"))
        if members:
            if all(tensor.stop_gradient for tensor in tensors):
                at.warn("will not move: all of its parameters have stop_gradient")
            factors = _layer_factors(members, layer_decay_of(group, at), at.at("layer_decay"))
            overrides.shares.update({tensor: (name, factor) for tensor, factor in zip(tensors, factors)})


def _present_rates(scheduler: SectionScheduler, followed: Any) -> dict[str, float]:
    if getattr(followed, "_origin", None) is not scheduler._origin:
        raise ValueError("the optimizer's scheduler was replaced, but its groups follow the old one; use from_config")
    return followed._rates_at(followed.last_epoch)


def _members(groups: Mapping[str, Mapping[str, Any]], place: Place, names: Sequence[str]) -> dict[str, list[str]]:
    """Each group's names, in the model's order."""
    in_order, owners = sorted(names), dict[str, str]()
    for group_name, group in groups.items():
        matches = list(_matched_by(group, place.at(group_name), in_order))
        if matches and all(name in owners for name in matches):
            problem = "gets no parameter: earlier groups take all that it matches, and the first match wins"
            place.at(group_name).warn(problem)
        owners.update({name: group_name for name in matches if name not in owners})
    members: dict[str, list[str]] = {group_name: [] for group_name in groups}
    for name in filter(owners.__contains__, names):
        members[owners[name]].append(name)
    return members


def _matched_by(group: Mapping[str, Any], place: Place, in_order: Sequence[str]) -> Iterator[str]:
    for index, glob in enumerate(globs_of(group, place)):
        if not (matches := _matches(glob, in_order)):
            raise place.at("params", index).error(_no_match(glob, in_order))
        yield from matches
    for index, pattern in enumerate(patterns_of(group, place)):
        # The suites share one list of patterns between models, so this is no error.
        if not (matches := list(filter(pattern.search, in_order))):
            place.at("regex", index).warn(f"{shown(pattern.pattern)} is found in no parameter's name")
        yield from matches


def _matches(glob: str, in_order: Sequence[str]) -> list[str]:
    # Only names with the glob's literal start are tried, so many groups do not cost groups times names.
    start = re.split(r"[*?[]", glob, maxsplit=1)[0]
    candidates = in_order[bisect_left(in_order, start) : bisect_left(in_order, start + "\U0010ffff")]
    return [name for name in candidates if fnmatch.fnmatchcase(name, glob)]


def _no_match(glob: str, in_order: Sequence[str]) -> str:
    text = glob.strip("*.")[:80]
    inside = [name for name in in_order if text.casefold() in name.casefold()]
    closest = inside[:3] or difflib.get_close_matches(text, in_order, n=3, cutoff=0)
    return (
        f"{shown(glob)} matches no parameter. A glob spans the whole name, and a tied weight has its first name only. "
        f"The nearest names are {', '.join(map(shown, closest))}"
    )


def _layer_factors(names: Sequence[str], decay: float | None, place: Place) -> list[float]:
    if decay is None:
        return [1.0] * len(names)
    found = next((found for pattern in _LAYER_NAMES if any(found := [pattern.match(name) for name in names])), [])
    stacks = list(dict.fromkeys(match[1] for match in found if match))
    # `head.0.` must not pass for the stack beside `block0.` and `block1.`. A lone `conv1.` is no stack.
    others = [_LAYER_NAMES[1].match(name) for name, match in zip(names, found) if not match]
    numbered = Counter(stem for stem, _ in {match.groups() for match in others if match})
    stacks += sorted(stem for stem, count in numbered.items() if count > 1)
    if not stacks:
        raise place.error(f"the group has no numbered layers, such as encoder.layers.0; it has {shown(list(names))}")
    if len(stacks) > 1:
        raise place.error(f"the group has several stacks of numbered layers, {shown(stacks)}; give each its own group")
    numbers = sorted({int(match[2]) for match in found if match})
    depths = {number: len(numbers) - index for index, number in enumerate(numbers)}
    first = next(index for index, match in enumerate(found) if match)
    return [
        decay ** (depths[int(match[2])] if match else len(numbers) + 1 if index < first else 0)
        for index, match in enumerate(found)
    ]
