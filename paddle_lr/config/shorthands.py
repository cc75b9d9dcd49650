"""Short ways to write a setting. They are spelled out first, so that nothing else has to know them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from . import values
from .errors import Place, shown
from .placed import Located, assembled, located_items, place_of

# Says whether the optimizer that a mapping names has an argument `betas` of its own.
TakesBetas = Callable[[Mapping[str, Any]], bool]


def spelled_out(section: Any, place: Place, takes_betas: TakesBetas = lambda _: False) -> Any:
    """Return the section without `betas`, and with a mapping as `grad_clip`. If it has no such key, it is the same."""
    if not isinstance(section, Mapping):
        return section
    place = place_of(section, place)
    original = located_items(section, place)
    keeps_betas = takes_betas(section) if _mentions_betas(section) else True
    entries = dict(original) if keeps_betas else _with_beta1_and_beta2(original)
    clip = entries.get("grad_clip")
    if clip and not isinstance(clip.value, (Mapping, type(None))):
        entries["grad_clip"] = Located(_global_clip(clip), clip.place)
    groups = entries.get("groups")
    if groups and _mentions_betas(groups.value):
        spelled = {name: _group(group, keeps_betas, takes_betas) for name, group in located_items(*groups).items()}
        entries["groups"] = Located(assembled(groups.place, spelled), groups.place)
    is_same = entries.keys() == original.keys() and all(entries[key] is original[key] for key in entries)
    return section if is_same else assembled(place, entries)


def _mentions_betas(value: Any, depth: int = 3) -> bool:
    """Look as deep as the optimizer of a group."""
    if not isinstance(value, Mapping):
        return False
    return "betas" in value or (depth > 0 and any(_mentions_betas(item, depth - 1) for item in value.values()))


def _group(group: Located, keeps_betas: bool, takes_betas: TakesBetas) -> Located:
    if not isinstance(group.value, Mapping):
        return group
    entries = located_items(*group)
    optimizer = entries.get("optimizer")
    if optimizer:
        entries["optimizer"] = Located(spelled_out(*optimizer, takes_betas), optimizer.place)
    return Located(assembled(group.place, entries if keeps_betas else _with_beta1_and_beta2(entries)), group.place)


def _with_beta1_and_beta2(entries: Mapping[str, Located]) -> dict[str, Located]:
    spelled = dict(entries)
    betas = spelled.pop("betas", None)
    if betas is None:
        return spelled
    if not isinstance(betas.value, (list, tuple)) or len(betas.value) != 2:
        raise betas.place.error(f"expected two numbers, such as [0.9, 0.95]; got {shown(betas.value)}")
    for key, beta in zip(("beta1", "beta2"), values.list_of(Located)(*betas)):
        if key in spelled:
            raise betas.place.error(f"says the same as {key}; keep one of them")
        spelled[key] = beta
    return spelled


def _global_clip(clip: Located) -> Mapping[str, Any]:
    try:
        limit = values.positive(*clip)
    except ValueError:
        raise clip.place.error(
            "expected a number above 0, or a mapping such as {name: ClipGradByValue, value: 1.0}; for no clip, write "
            f"null. Got {shown(clip.value)}"
        ) from None
    return assembled(clip.place, {"name": "ClipGradByGlobalNorm", "value": limit})
