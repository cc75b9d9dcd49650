"""What a run finds in its folder, and whether that is its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import paddle

from ..checkpoint import upgrade
from ..checkpoint.assembly import Parts
from ..checkpoint.contents import Contents
from ..checkpoint.loading import load_components
from ..checkpoint.trees import unpacked
from ..data.indexed import IndexedLoader
from ..distributed import ranks
from ..suites.plans import Plan
from . import section_record
from .history import RECORD, History

_REMEDY = "Choose another output_dir for a new run, or pass allow_changes=True to continue"


@dataclass
class Past:
    """What a run did before this process started.

    `record` is that of the checkpoint in `path`, if there is one. `sections` are the run's earlier OPTIMIZER sections.
    """

    path: Path | None = None
    record: Mapping[str, Any] = field(default_factory=dict)
    sections: list[Any] = field(default_factory=list)
    best: Mapping[str, float] = field(default_factory=dict)

    def best_metric(self, mode: str | None) -> float:
        return self.best.get(mode or "", math.nan)


def resume(history: History, parts: Parts, config: Mapping[str, Any], plan: Plan, allow_changes: bool) -> Past:
    """Load the newest checkpoint, if there is one. Nothing changes if the folder is another run's."""
    contents = history.newest()
    past = Past()
    has_new_section = False
    if contents is not None:
        saved: Any = contents.get(RECORD)
        past = Past(contents.path.parent, saved.state)
        changes = section_record.difference(past.record["section"], config, plan)
        if changes and not allow_changes:
            raise ValueError(f"{past.path} is from another OPTIMIZER section. {_REMEDY} with these changes:{changes}")
        has_new_section = bool(changes)
        if not allow_changes:
            ranks.all_or_none(lambda: _check_data(contents, parts.loader))
    best = history.best_record()
    if contents is not None:
        past.sections = upgrade.earlier_sections(past.record, best)
    if has_new_section:
        past.sections.append(past.record["section"])
    if best is not None:
        changes = section_record.difference(best["section"], config, plan)
        if not changes or any(best["section"]["keys"] == section["keys"] for section in past.sections):
            past.best = best.get("best") or {}
        elif not allow_changes:
            raise ValueError(
                f"{history.root / 'best'} is from another OPTIMIZER section. {_REMEDY} and replace it. "
                f"The changes are:{changes}"
            )
    if contents is not None:
        load_components(contents, parts)
    return past


def _check_data(contents: Contents, loader: Any) -> None:
    saved = contents.get("loader", paddle.distributed.get_rank())
    if saved is None or not isinstance(loader, IndexedLoader):
        return
    position = unpacked(saved.state["position"], saved.arrays)
    if not position.get("is_stream") and position["samples"] != len(loader.dataset):
        raise ValueError(
            f"{contents.path.parent} is from a dataset of {position['samples']:,} samples, and this one has "
            f"{len(loader.dataset):,}. {_REMEDY} with the new data"
        )
