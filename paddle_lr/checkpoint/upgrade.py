"""The readers of what earlier releases stored. Each returns the current format, so no other file knows an older one."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

from .evaluated import averages_in
from .protocol import Saved
from .trees import packed

# What a wrapper puts before each name. The first release stored it, except under `DataParallel`.
_WRAPPER_PREFIXES = ("_layers.", "_layer.")


def current_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest in the current layout. Its `version` and `checksum` stay those of the file."""
    if manifest["version"] != 1:
        return manifest
    return {
        **manifest,
        "folder": manifest["tensors"]["folder"],
        "files": {"tensors.safetensors": manifest["tensors"]},
        "state": _state_from_version_1(manifest["state"]),
    }


def _state_from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    loader = state["loader"]
    scheduler = state["scheduler"]
    shared = {
        "model": {"tensors": state["model"], "stop_gradient": None, "left_out": {}},
        "optimizer": {"class": state["optimizer"], "scheduler": scheduler, "rates": state["rates"], "settings": {}},
        "gradients": state["zeroed_gradients"],
        "extra": state["extra"],
    }
    if loader:
        waits = bool(scheduler) and scheduler["last_epoch"] == loader["epoch"]
        shared["loader"] = {"position": packed(loader, "loader", {}), "waits_for_epoch_end": waits}
    return {"shared": shared, "ranks": state["ranks"]}


def current_tensor_key(key: str, version: int) -> str:
    """Return the current form of a key in a tensor file. In version 1, a rank's tensors were all the model's."""
    if version == 1 and key.startswith("rank/"):
        _, rank, name = key.split("/", 2)
        return f"rank/{rank}/model/{name}"
    return key


def current_components(saved: Mapping[str, Saved], tensor_names: Set[str], is_stage: bool) -> dict[str, Saved]:
    """Return one rank's saved components with all current keys, and without the prefixes of wrappers.

    `tensor_names` are those of the model that loads, and `is_stage` says whether it is a stage of a pipeline.
    """
    components = dict(saved)
    components["model"] = _with_defaults(components["model"], per_rank={}, ties={})
    if "random" in components:
        components["random"] = _with_defaults(components["random"], degrees=[1, 1, 1])
    if "averaged_names" not in components:
        components["averaged_names"] = _inferred_averaged_names(components)
    # A model may have an attribute that is named like a prefix, so the names change only if none of them fits.
    if not is_stage and tensor_names.isdisjoint(components["model"].state["tensors"]):
        return {name: _renamed(name, component) for name, component in components.items()}
    return components


def without_model(saved: Mapping[str, Saved], version: int) -> dict[str, Saved]:
    """Return the `current_components`, where no model tells which names are meant."""
    return current_components(saved, set() if version == 1 else saved["model"].state["tensors"].keys(), is_stage=False)


def _with_defaults(component: Saved, **defaults: Any) -> Saved:
    return component._replace(state={**defaults, **component.state})


def _inferred_averaged_names(components: Mapping[str, Saved]) -> Saved:
    """Assume that each `EMA` in `state` names its tensors as the model does."""
    model_arrays = components["model"].arrays
    names = {}
    for key in sorted(components):
        if key.startswith("state."):
            names[key] = {name: name for name in averages_in(components[key]) if name in model_arrays}
    return Saved(names)


def _renamed(name: str, component: Saved) -> Saved:
    """Return the component called `name` without a prefix in any name of the model's tensors."""
    state = component.state
    arrays = component.arrays
    if name == "model":
        state = state | {key: _renamed_keys(state[key]) for key in ("tensors", "left_out", "per_rank")}
        if state["stop_gradient"] is not None:
            state["stop_gradient"] = list(map(_without_prefixes, state["stop_gradient"]))
        arrays = _renamed_keys(arrays)
    elif name.startswith("optimizer"):
        state = state | {"settings": _renamed_keys(state["settings"])}
        arrays = {_renamed_slot_key(key): array for key, array in arrays.items()}
    elif name == "gradients":
        state = list(map(_without_prefixes, state))
    elif name == "pending_gradients":
        arrays = _renamed_keys(arrays)
    elif name == "averaged_names":
        state = {key: _renamed_values(names) for key, names in state.items()}
    return component._replace(state=state, arrays=arrays)


def _renamed_keys(by_name: Mapping[str, Any]) -> dict[str, Any]:
    return {_without_prefixes(name): value for name, value in by_name.items()}


def _renamed_values(names: Mapping[str, str]) -> dict[str, str]:
    return {key: _without_prefixes(name) for key, name in names.items()}


def _renamed_slot_key(key: str) -> str:
    slot, separator, name = key.partition("/")
    return slot + separator + _without_prefixes(name)


def _without_prefixes(name: str) -> str:
    while name.startswith(_WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name


def current_run_record(record: Mapping[str, Any], best_record: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a run's record with the keys that came with the log and `patience`."""
    best = best_record and best_record.get("best")
    defaults: dict[str, Any] = {
        "loss": None,
        "lines_at_step": 0,
        "metric_name": "",
        "best_so_far": best or {},
        "without_better": 0,
        "norms": [],
    }
    return {**defaults, **record, "earlier_sections": _earlier_sections(record, best_record)}


def _earlier_sections(record: Mapping[str, Any], best_record: Mapping[str, Any] | None) -> list[Any]:
    """Return the OPTIMIZER sections that a run had before that of `record`.

    Earlier releases did not record them, so the section of the run's best checkpoint counts as one.
    """
    if "earlier_sections" in record:
        return list(record["earlier_sections"])
    if best_record is None or best_record["section"] == record["section"]:
        return []
    return [best_record["section"]]
