"""How deep each parameter lies, counted from the model's output. Its rate is multiplied by `rate ** depth`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import paddle

from ...config.errors import shown
from ...config.groups import LayerDecay
from .names import ModelIndex

# `layers.3.`; or, in a model without such names, `layer_3.` and `block3.`.
_LAYER_NAMES = (re.compile(r"(|.*?\.)([0-9]+)(?:\.|$)"), re.compile(r"(.*?)([0-9]+)\."))
_CONTAINERS = (paddle.nn.LayerList, paddle.nn.Sequential)
_MOST_PARTS_OF_A_BLOCK = 4  # A bottleneck with its shortcut has four convolutions of one class.


class Depths:
    """This finds the depths in one model. What does not depend on the group is found once."""

    def __init__(self, model: ModelIndex) -> None:
        self._model = model
        self._by_classes: dict[tuple[str, ...], Mapping[str, int]] = {}

    def factors(self, decay: LayerDecay | None, names: Sequence[str]) -> list[float]:
        """Return the rate's factor for each of a group's parameters, which are given in the model's order."""
        if decay is None:
            return [1.0] * len(names)
        if decay.numbered:
            return [decay.rate**depth for depth in _by_word(decay, names)]
        if not decay.layers:
            return [decay.rate**depth for depth in self._by_number(decay, names)]
        if decay.layers not in self._by_classes:
            self._by_classes[decay.layers] = self._by_class(decay)
        depths = [self._by_classes[decay.layers].get(name, 0) for name in names]
        if not any(depths):
            decay.place.warn(
                "has no effect: all parameters of the group come after the last of these layers. Remove it", "no-effect"
            )
        return [decay.rate**depth for depth in depths]

    def _by_class(self, decay: LayerDecay) -> Mapping[str, int]:
        place = decay.place.at("layers")
        paths = {layer.path for i, name in enumerate(decay.layers) for layer in self._model.of_class(name, place.at(i))}
        # For each parameter: how many of the counted layers have begun, and whether it is inside the last of those.
        positions: dict[str, tuple[int, bool]] = {}
        count = 0
        prefix = None
        for path, _, names in self._model.layers:
            is_inside = prefix is not None and path.startswith(prefix)
            if path and path in paths and not is_inside:
                count += 1
                prefix = f"{path}."
                is_inside = True
            positions |= {name: (count, is_inside) for name in names if name not in positions}
        if not count:
            raise place.error("names the class of the whole model; name the class of its blocks")
        only = self._layers[(prefix or "").removesuffix(".")]
        if count == 1 and _blocks_in(only):
            place.warn(
                f"counts one {type(only).__name__}, and not its blocks; {self._other_form(decay, [*paths])}", "other"
            )
        return {
            name: count + 1 - begun if is_inside or begun < count else 0
            for name, (begun, is_inside) in positions.items()
        }

    def _by_number(self, decay: LayerDecay, names: Sequence[str]) -> list[int]:
        pattern = next((form for form in _LAYER_NAMES if any(map(form.match, names))), _LAYER_NAMES[0])
        found = [pattern.match(name) for name in names]
        stack = self._the_stack(decay, names, found)
        numbers = sorted({int(match[2]) for match in found if match})
        paths = list(dict.fromkeys(match[1] + match[2] for match in found if match))
        if any(_blocks_in(self._layers[path]) for path in paths if path in self._layers):
            raise decay.place.error(
                f"would count the {len(numbers)} stages {shown(stack + 'N')}, and not the blocks inside them; "
                f"to count blocks, {self._other_form(decay, paths)}"
            )
        total = len(self._numbers[pattern][stack])
        if len(numbers) < total:
            raise decay.place.error(
                f"would count only the group's {len(numbers)} of the {total} layers {shown(stack + 'N')}; "
                f"to count all of them, {self._other_form(decay, paths)}"
            )
        by_number = {number: len(numbers) - index for index, number in enumerate(numbers)}
        first = next(index for index, match in enumerate(found) if match)
        depths = []
        for index, match in enumerate(found):
            if match:
                depths.append(by_number[int(match[2])])
            elif index < first:
                depths.append(len(numbers) + 1)
            else:
                depths.append(0)
        return depths

    def _the_stack(self, decay: LayerDecay, names: Sequence[str], found: Sequence[re.Match[str] | None]) -> str:
        # `head.0.` must not pass for the stack beside `block0.` and `block1.`. A lone `conv1.` is no stack.
        others = [_LAYER_NAMES[1].match(name) for name, match in zip(names, found) if not match]
        numbered = Counter(stem for stem, _ in {match.groups() for match in others if match})
        stacks = list(dict.fromkeys(match[1] for match in found if match))
        stacks += sorted(stem for stem, count in numbered.items() if count > 1)
        if not stacks:
            raise decay.place.error(
                f"the group has no numbered layers, such as encoder.layers.0; it has {shown(list(names))}. "
                f"To count the layers of the whole model, {self._other_form(decay, [])}"
            )
        if len(stacks) > 1:
            paths = [match[1] + match[2] for match in (*found, *others) if match and match[1] in stacks]
            raise decay.place.error(
                f"the group has several stacks of numbered layers, {shown(stacks)}; give each its own group, or, to "
                f"count through all of them, {self._other_form(decay, list(dict.fromkeys(paths)))}"
            )
        return stacks[0]

    def _other_form(self, decay: LayerDecay, paths: Sequence[str]) -> str:
        counted = [self._layers[path] for path in paths if path in self._layers]
        blocks = [block for layer in counted for block in _blocks_in(layer)] or counted or _blocks_in(self._layers[""])
        # A head's `Linear` must not be named beside the blocks: every `Linear` of the model would then count.
        blocks = [block for block in blocks if any(True for _ in block.children())] or blocks
        classes = list(dict.fromkeys(type(block).__name__ for block in blocks)) or ["CLASS_OF_THE_BLOCKS"]
        layers = classes[0] if len(classes) == 1 else f"[{', '.join(classes)}]"
        return f"write `layer_decay: {{rate: {decay.rate:g}, layers: {layers}}}`"

    @cached_property
    def _layers(self) -> Mapping[str, paddle.nn.Layer]:
        return {sublayer.path: sublayer.layer for sublayer in self._model.layers}

    @cached_property
    def _numbers(self) -> Mapping[re.Pattern[str], Mapping[str, set[int]]]:
        """Return the layer numbers of each stack in the whole model."""
        numbers = {pattern: defaultdict[str, set[int]](set) for pattern in _LAYER_NAMES}
        for pattern, stacks in numbers.items():
            for match in filter(None, map(pattern.match, self._model.parameters)):
                stacks[match[1]].add(int(match[2]))
        return numbers


def _by_word(decay: LayerDecay, names: Sequence[str]) -> list[int]:
    """A parameter without a number counts as before the first layer, wherever it is in the model."""
    patterns = [re.compile(rf"{re.escape(word)}\.([0-9]+)\.") for word in decay.numbered]
    matches = [next(filter(None, (pattern.search(name) for pattern in patterns)), None) for name in names]
    numbers = [int(match[1]) if match else -1 for match in matches]
    needed = max(numbers) + 1
    if needed == 0:
        problem = f"no parameter of the group has {shown(decay.numbered[0] + '.0.')} in its name; it has {shown(names)}"
        raise decay.place.at("numbered").error(problem)
    if decay.count not in (None, needed):
        problem = (
            f"is {decay.count}, but the names in the model have the numbers of {needed} layers; raise or remove it"
        )
        decay.place.at("count").warn(problem, "other")
    return [(decay.count or needed) - number for number in numbers]


def _blocks_in(layer: paddle.nn.Layer) -> list[paddle.nn.Layer]:
    """Return the innermost layers that have parameters and are in a list of one class."""
    children = list(layer.children())
    fewest = 2 if isinstance(layer, _CONTAINERS) else _MOST_PARTS_OF_A_BLOCK + 1
    if len(children) >= fewest and len(set(map(type, children))) == 1:
        return [block for child in children if child.parameters() for block in _blocks_in(child) or [child]]
    # Experts stand side by side, and not one after another.
    return [block for name, child in layer.named_children() if "expert" not in name for block in _blocks_in(child)]
