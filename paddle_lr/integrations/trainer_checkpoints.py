"""The state of any optimizer in a trainer's own checkpoints. The unified and flex formats know only that of AdamW."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from ..config.errors import shown
from ..distributed.ranks import from_every_rank
from ..optim.settings.names import named_parameters
from ..optim.settings.table import has_ema, table_of, trained_by
from ..optim.state import MASTER, MASTERS, NAME_TABLE, SCHEDULER, NamedState, by_parameter, plain_values
from ..optim.updater import CombinedOptimizer, stage_plain_values, stage_state
from ..paddle_internals import flex
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.dtypes import is_half
from ..paddle_internals.fleet import sharding_option, splits_the_model
from ..paddle_internals.optimizers import has_amsgrad, innermost, replaced
from ..paddle_internals.sharding import sharding_of
from ..paddle_internals.trainer import around_restoring, around_restoring_flex, around_saving
from .loaded_state import hand_over

_UNIFIED = "unified_checkpoint"
_FLEX = "flex_checkpoint"
# One process cannot load a unified checkpoint without any state, as that of SGD would be.
_PLACEHOLDER = "no_state"
_FLEX_MASTER = "w"
_FLEX_SLOTS_OF_ADAMW = {"moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc", _FLEX_MASTER}
# These reach into the optimizer for AdamW's moments and master weights. `O0` means no quantization.
_ONLY_FOR_ADAMW = (
    "enable_zero_cost_checkpoint",
    "zcc_save_ema_coef",
    "sharded_model_from_ema",
    "offload_optim",
    "ckpt_quant_stage",
)


def keep_state_in_checkpoints(trainer: Any) -> None:
    around_saving(trainer, partial(_saving, trainer))
    around_restoring(trainer, partial(_restoring, trainer))
    around_restoring_flex(trainer, partial(_restoring_flex, trainer))


def check_state_can_be_kept(trainer: Any, optimizer: Any) -> None:
    """Refuse a state that the trainer's checkpoints cannot hold. Call this before the first update.

    The trainer would fail only when it saves or resumes, or leave some state out.
    """
    args = trainer.args
    if not _is_plain_adamw(optimizer):
        for name in _ONLY_FOR_ADAMW:
            if getattr(args, name, None) not in (None, False, "O0"):
                raise ValueError(f"the trainer's {name} works only with one AdamW without amsgrad; leave it out")
    if args.save_strategy.value == "no" or args.ignore_save_lr_and_optim:
        return
    save_format = _save_format(args)
    if save_format in (_FLEX, "sharding_io") and not _is_plain_adamw(optimizer):
        _require_whole_state(args, save_format)
    if save_format in (_UNIFIED, _FLEX):
        plain = plain_values(optimizer.state_dict())
        if plain:
            raise ValueError(
                f"{save_format} holds only tensors, but the optimizer's state has {shown(list(plain))}; "
                "choose the trainer's plain format"
            )
    is_combined = isinstance(optimizer, CombinedOptimizer)
    if is_combined and _slices_parameters(args):
        warnings.warn("under split_param, a section with several optimizers may not resume; turn it off", stacklevel=1)
    always_merges = save_format == _UNIFIED and not hasattr(trainer, "unified_checkpoint_handler")
    if always_merges and args.world_size > 1 and (is_combined or _has_frozen(optimizer)):
        warnings.warn(
            "on several ranks, PaddleNLP 2 cannot resume a section with a frozen group or several optimizers "
            "from a unified checkpoint; turn off unified_checkpoint",
            stacklevel=1,
        )


def _is_plain_adamw(optimizer: Any) -> bool:
    """Say whether its state is just AdamW's two moments and their powers."""
    return isinstance(optimizer, paddle.optimizer.AdamW) and not (has_amsgrad(optimizer) or has_ema(optimizer))


def _slices_parameters(args: Any) -> bool:
    is_asked = getattr(args, "split_param", False) or "split_param" in (args.sharding_parallel_config or "")
    return bool(args.sharding and is_asked)


def _has_frozen(optimizer: Any) -> bool:
    table = table_of(optimizer)
    return table is not None and (table.has_frozen or bool(table.thaws))


def _require_whole_state(args: Any, checkpoint_format: str | None) -> None:
    if splits_the_model() or args.enable_auto_parallel:
        raise ValueError(
            f"when ranks divide the model or the optimizer, {checkpoint_format} holds only the state of one AdamW "
            f"without amsgrad; set save_checkpoint_format and load_checkpoint_format to {_UNIFIED}"
        )


def _save_format(args: Any) -> str | None:
    """Return the format in which the trainer saves. PaddleNLP has only a flag for the unified one."""
    return getattr(args, "save_checkpoint_format", _UNIFIED if args.unified_checkpoint else None)


@contextmanager
def _saving(trainer: Any) -> Iterator[None]:
    args = trainer.args
    optimizer = innermost(trainer.optimizer)
    save_format = None if args.ignore_save_lr_and_optim else _save_format(args)
    with ExitStack() as stack:
        if save_format == _FLEX and not _is_plain_adamw(optimizer):
            _require_whole_state(args, _FLEX)
            stack.enter_context(flex.offering(optimizer, partial(_for_flex, optimizer, trainer.model)))
        if save_format == _UNIFIED and not _is_plain_adamw(optimizer):
            marked = partial(_for_unified, optimizer, optimizer.state_dict)
            stack.enter_context(replaced(optimizer, {"state_dict": marked}))
        if save_format == _UNIFIED and args.world_size > 1 and not _can_be_merged(optimizer):
            options = [*args.unified_checkpoint_config, "ignore_merge_optimizer"]
            stack.enter_context(replaced(args, {"unified_checkpoint_config": options}))
        yield


def _can_be_merged(optimizer: Any) -> bool:
    """Say whether several ranks can load a merged state.

    They can only if all parameters without `stop_gradient` have the same, known slots.
    """
    known = (paddle.optimizer.Adam, paddle.optimizer.AdamW, paddle.optimizer.Lamb, paddle.optimizer.Momentum)
    return isinstance(optimizer, known) and not (has_amsgrad(optimizer) or has_ema(optimizer) or _has_frozen(optimizer))


def _for_unified(optimizer: Any, original_state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the optimizer's state under keys that a unified checkpoint takes.

    The trainer splits any key at `_fp32_master_0_`, which it does not store. Other keys must be ones it knows.
    """
    state_dict = original_state_dict()
    state = by_parameter(state_dict, {parameter.name: parameter.name for parameter in parameters_of(optimizer)})
    if paddle.distributed.get_world_size() == 1 and all(slots.keys() == {MASTER} for slots in state.values()):
        state = {parameter.name: {_PLACEHOLDER: paddle.zeros([1])} for parameter in trained_by(optimizer)[:1]}
    marked = {}
    for name, slots in state.items():
        for slot, tensor in slots.items():
            if slot != MASTER:
                marked[f"{name}_fp32_master_0_{slot}_0"] = tensor
    return marked | {key: state_dict[key] for key in (MASTERS, SCHEDULER) if key in state_dict}


def _for_flex(optimizer: Any, model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    # As for AdamW, a tied weight has the name that sorts first.
    names = {name: shard.local_tensor.name for name, shard in sorted(model.sharded_state_dict().items())}
    tensors = {}
    for name, slots in by_parameter(optimizer.state_dict(), names).items():
        for slot, tensor in slots.items():
            flex_slot = _FLEX_MASTER if slot == MASTER else slot
            tensors[f"{name}.{flex_slot}_0"] = tensor
    return tensors


def _restoring(trainer: Any, checkpoint: str | None) -> AbstractContextManager[None]:
    """Take over the restoring of the optimizer's state. The trainer restores the scheduler from a file of its own."""
    if checkpoint is None:
        return nullcontext()
    optimizer = innermost(trainer.optimizer)
    named = named_parameters(trainer.model)
    generated_names = _saved_names(trainer.args, checkpoint)
    if generated_names is None:
        generated_names = {name: parameter.name for name, parameter in named.items()}

    def restore(state_dict: dict[str, Any]) -> None:
        hand_over(state_dict)
        known_names = {name: generated for name, generated in generated_names.items() if name in named}
        state = by_parameter(state_dict, known_names)
        state = _without_extras(state, trainer.optimizer, named)
        slices = _slices_of(trainer.optimizer, named, state) if sharding_option("split_param") else {}
        restore_tensors = stage_state(optimizer, {**named, **slices}, state)
        restore_plain_values = stage_plain_values(optimizer, state_dict)
        restore_tensors()
        restore_plain_values()

    # On the wrapper, since that of sharding would drop what it does not expect.
    return replaced(trainer.optimizer, {"set_state_dict": restore})


def _slices_of(optimizer: Any, named: Mapping[str, paddle.Tensor], names: Iterable[str]) -> dict[str, paddle.Tensor]:
    sharding = sharding_of(optimizer)
    shards = {name: sharding.updated(named[name]) for name in names}
    return {name: shard.tensor for name, shard in shards.items() if shard}


def _saved_names(args: Any, checkpoint: str) -> Mapping[str, str] | None:
    """Return the generated name of each saved weight.

    The saved state is keyed by these names, which a rebuilt template changes.
    """
    weights = Path(checkpoint, "model_state.pdparams")
    is_reader = paddle.distributed.get_rank() == 0 and weights.is_file() and not args.sharding
    saved = paddle.load(str(weights), return_numpy=True, keep_name_table=True) if is_reader else {}
    return from_every_rank(saved.get(NAME_TABLE))[0]


def _without_extras(state: NamedState, optimizer: Any, named: Mapping[str, paddle.Tensor]) -> NamedState:
    """Drop the placeholder, and the master weights that the optimizer does not keep.

    A unified checkpoint also counts float32 weights, and weights that do not train, as master weights.
    """
    with_master = set(filter(is_half, trained_by(optimizer)))
    for name, slots in state.items():
        slots.pop(_PLACEHOLDER, None)
        if named[name] not in with_master:
            slots.pop(MASTER, None)
    return {name: slots for name, slots in state.items() if slots}


@contextmanager
def _restoring_flex(trainer: Any, checkpoint: str) -> Iterator[None]:
    args = trainer.args
    optimizer = innermost(trainer.optimizer)
    takes_state = not args.ignore_load_lr_and_optim
    saved: dict[str, Any] = {}
    if takes_state:
        for folder in ("optimizer_state", "master_weight"):
            saved.update(flex.saved_tensors(Path(checkpoint, folder)))
    if _is_plain_adamw(optimizer):
        # The trainer would pass over the keys that it does not know, and start AdamW anew.
        saved_slots = {_name_and_slot(key)[1] for key in saved}
        foreign = sorted(saved_slots - _FLEX_SLOTS_OF_ADAMW)
        if foreign:
            raise ValueError(
                f"{checkpoint} is of another optimizer than AdamW: it has the state {shown(foreign)}. "
                "Resume with the section that wrote it"
            )
        with flex.without_wrapper(trainer.optimizer):
            yield
        return
    if takes_state:
        _require_whole_state(args, _FLEX)
    tensors = {key: paddle.zeros(shape, dtype) for key, (shape, dtype) in saved.items()}
    with flex.offering(optimizer, lambda: tensors), flex.without_wrapper(trainer.optimizer):
        yield
    hand_over(tensors)
    by_generated_name = {parameter.name: parameter for parameter in trainer.model.parameters()}
    shards = trainer.model.sharded_state_dict()
    named = {name: by_generated_name.get(shard.local_tensor.name) for name, shard in shards.items()}
    state: NamedState = defaultdict(dict)
    for key, tensor in tensors.items():
        name, slot = _name_and_slot(key)
        state[name][MASTER if slot == _FLEX_MASTER else slot] = tensor
    restore = stage_state(optimizer, named, state)
    restore()


def _name_and_slot(flex_key: str) -> tuple[str, str]:
    name, _, slot = flex_key.rpartition(".")
    return name, slot.removesuffix("_0")
