"""Which group each parameter belongs to."""

from __future__ import annotations

import difflib
import fnmatch
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from ...config.errors import shown
from ...config.groups import Group
from .names import ModelIndex


class Membership(NamedTuple):
    """Both map the names of parameters to groups, and leave out those without one.

    `owners` has the first group that matches, and `bases` the first of those without `inherit`.
    """

    owners: Mapping[str, Group]
    bases: Mapping[str, Group]

    def deciding(self, writes: Callable[[Group], object]) -> dict[str, Group]:
        """Map each name to the group that decides on one setting. `writes` says whether a group has it."""
        return {name: group if writes(group) else self.bases.get(name, group) for name, group in self.owners.items()}

    @property
    def freezers(self) -> dict[str, Group]:
        return self.deciding(lambda group: group.starts_frozen or group.must_train)


def membership_of(groups: Iterable[Group], model: ModelIndex) -> Membership:
    names = _Names(list(model.parameters))
    owners: dict[str, Group] = {}
    bases: dict[str, Group] = {}
    taken_by_type: set[str] = set()
    for group in groups:
        by_type = set(_matched_by_type(group, model))
        matches = {*_matched_by_name(group, names), *by_type}
        taken = {name for name in matches if name in owners}
        lost = taken if group.inherits else {name for name in matches if name in bases}
        thawed = [name for name in sorted(lost) if not (owners[name].starts_frozen or owners[name].must_train)]
        by_accident = [name for name in thawed if name in taken_by_type]
        doubtful = [name for name in thawed if name in by_type]
        if group.starts_frozen and by_accident:
            raise group.place.error(_not_frozen(by_accident, owners))
        if group.starts_frozen and doubtful:
            group.place.warn(_not_frozen(doubtful, owners), "other")
        elif matches and lost == matches:
            group.place.warn(
                "gets no parameter: earlier groups take all that it matches, and the first match wins. "
                "Put it earlier, or remove it",
                "other",
            )
        owners.update(dict.fromkeys(matches - taken, group))
        if not group.inherits:
            bases.update(dict.fromkeys(matches - lost, group))
        taken_by_type |= by_type - taken
    return Membership(owners, bases)


def _not_frozen(names: list[str], owners: dict[str, Group]) -> str:
    earlier = shown(owners[names[0]].name)
    return (
        f"does not freeze {shown(names)}: the earlier group {earlier} matches too, and the first match wins. "
        f"Put the frozen group first, or write `frozen: false` in {earlier} to train them"
    )


class _Names:
    """A glob is tried only on the names that have its rarest piece of plain text, which one search finds in all."""

    def __init__(self, names: list[str]) -> None:
        self.all = names
        self._text = "\0".join(names)
        self._starts = list(accumulate((len(name) + 1 for name in names), initial=0))

    def matching(self, glob: str) -> list[str]:
        pieces = [piece for piece in re.split(r"\[.*\]|[*?]", glob, flags=re.DOTALL) if piece]
        rarest = pieces[0] if len(pieces) == 1 else min(pieces, key=self._text.count, default="")
        return [name for name in self._containing(rarest) if fnmatch.fnmatchcase(name, glob)]

    def _containing(self, piece: str) -> Iterator[str]:
        position = self._text.find(piece)
        while position >= 0:
            index = bisect_right(self._starts, position) - 1
            yield self.all[index]
            position = self._text.find(piece, self._starts[index + 1])


def _matched_by_name(group: Group, names: _Names) -> Iterator[str]:
    for index, glob in enumerate(group.globs):
        matches = names.matching(glob)
        if not matches:
            raise group.place.at("params", index).error(_no_match(glob, sorted(names.all)))
        yield from matches
    for index, pattern in enumerate(group.patterns):
        matches = list(filter(pattern.search, names.all))
        if not matches:  # The suites share one list of patterns between models, so this is no error.
            group.place.at("regex", index).warn(
                f"{shown(pattern.pattern)} is found in no parameter's name; correct or remove it", "other"
            )
        yield from matches


def _matched_by_type(group: Group, model: ModelIndex) -> Iterator[str]:
    for index, name in enumerate(group.types):
        place = group.place.at("types", index)
        layers = model.of_class(name, place)
        matches = [parameter for layer in layers for parameter in layer.parameters]
        if not matches:
            raise place.error(
                f"no {shown(name)} has parameters of its own, and `types` does not take those of its sublayers; "
                f"name their classes, or write `params` such as {shown(f'{layers[0].path}.*'.lstrip('.'))}"
            )
        yield from matches


def _no_match(glob: str, names: list[str]) -> str:
    text = glob.strip("*.")[:80]
    inside = [name for name in names if text.casefold() in name.casefold()]
    closest = inside[:3] or difflib.get_close_matches(text, names, n=3, cutoff=0.4)
    hint = f"The nearest names are {', '.join(map(shown, closest))}" if closest else f"The model has {shown(names)}"
    return (
        f"{shown(glob)} matches no parameter. A glob spans the whole name, and a tied weight has its first name only. "
        + hint
    )
