"""What a run finds in its folder, and whether that is its own."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import paddle

from ..checkpoint import folder, upgrade
from ..checkpoint.assembly import Parts, on_all_ranks
from ..checkpoint.contents import Contents
from ..checkpoint.loading import load_components, undamaged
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
    `best` is the metric in the folder of that name. If the checkpoint `is_branched_from` another run, `changes` says
    how the section differs.
    """

    path: Path | None = None
    record: Mapping[str, Any] = field(default_factory=dict)
    sections: list[Any] = field(default_factory=list)
    best: Mapping[str, float] = field(default_factory=dict)
    is_branched_from: bool = False
    changes: str = ""

    def best_metric(self, mode: str | None) -> float:
        return self.best.get(mode or "", math.nan)


def branch(source: Path, parts: Parts, config: Mapping[str, Any], plan: Plan, past: Past) -> Past:
    """Load the checkpoint of another run. That run's best metric and log stay its own."""
    contents = on_all_ranks(lambda: undamaged(folder.newest_in(source)))
    saved = contents.get(RECORD)
    if saved is None or "optimizer" not in contents.names:
        raise ValueError(
            f"resume_from needs a checkpoint that a Run saved with its optimizer, and {source} is not one; "
            "to start from its weights, call load_checkpoint(..., optimizer=None) before you create the Run"
        )
    if not parts.allows_other_data:
        ranks.all_or_none(lambda: _check_data(contents, parts.loader, "Pass allow_changes=True to continue"))
    changes = section_record.difference(saved.state["section"], config, plan)
    with warnings.catch_warnings():
        # The run lists the changes itself, and here they are meant.
        warnings.filterwarnings("ignore", "the current config changes|these parameters continue with other settings")
        load_components(contents, parts)
    record = upgrade.current_run_record(saved.state, None)
    record |= {"metric_name": "", "best_so_far": {}, "without_better": 0, "lines_at_step": 0}
    return replace(past, path=contents.path.parent, record=record, is_branched_from=True, changes=changes)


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
            ranks.all_or_none(lambda: _check_data(contents, parts.loader, _REMEDY))
    best = history.best_record()
    if contents is not None:
        past.record = upgrade.current_run_record(past.record, best)
        past.sections = past.record["earlier_sections"]
    if has_new_section:
        past.sections.append(past.record["section"])
    if best is not None:
        changes = section_record.difference(best["section"], config, plan)
        if not changes or any(best["section"]["keys"] == section["keys"] for section in past.sections):
            past.best = best.get("best") or {}
            if has_new_section and best["step"] > past.record["step"]:
                warnings.warn(
                    f"{history.root / 'best'} is from step {best['step']:,} of the earlier section, and the run goes "
                    f"back to step {past.record['step']:,}. It stays until a metric beats it; to forget it, remove it",
                    stacklevel=2,
                )
        elif not allow_changes:
            raise ValueError(
                f"{history.root / 'best'} is from another OPTIMIZER section. {_REMEDY} and replace it. "
                f"The changes are:{changes}"
            )
    if contents is not None:
        load_components(contents, parts)
    return past


def _check_data(contents: Contents, loader: Any, remedy: str) -> None:
    saved = contents.get("loader", paddle.distributed.get_rank())
    if saved is None or not isinstance(loader, IndexedLoader):
        return
    position = unpacked(saved.state["position"], saved.arrays)
    if not position.get("is_stream") and position["samples"] != len(loader.dataset):
        raise ValueError(
            f"{contents.path.parent} is from a dataset of {position['samples']:,} samples, and this one has "
            f"{len(loader.dataset):,}. {remedy} with the new data"
        )
