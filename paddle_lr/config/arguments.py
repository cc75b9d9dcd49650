"""A constructor's signature as the schema of its config."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from inspect import Parameter
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from . import values
from .durations import DurationCheck
from .errors import Place, nearest, shown, unknown
from .timeline import Timeline

_NO_RUN = Timeline()


def check_keys(given: Collection[Any], valid: Collection[str], required: Iterable[str], place: Place) -> None:
    # Unknown keys come first: a misspelt key is also a missing one, and the hint is what helps.
    for key in given:
        if key not in valid:
            raise place.at(key).error(unknown("key", key, valid))
    for key in required:
        require_key(given, key, place)


def require_key(given: Collection[Any], key: str, place: Place, others: Sequence[str] = ()) -> None:
    """Raise an error if `key` is missing. `others` are keys that would do as well."""
    if key in given:
        return
    for written in given:
        if hint := nearest(written, [key, *others]):
            problem = "unknown key" if others else f"the key {key!r} is missing, and {shown(written)} looks like it"
            raise place.at(written).error(problem + hint)
    remedy = f"; write it, or {' or '.join(others)}" if others else ""
    raise place.at(key).error(f"this key is missing{remedy}")


@dataclass(frozen=True)
class Schema:
    """The keyword arguments of a class. With `**kwargs` it is open, and takes its parents' too."""

    parameters: Mapping[str, Parameter]
    required: tuple[str, ...]
    is_open: bool

    def takes(self, key: str) -> bool:
        return self.is_open or key in self.parameters

    def check_keys(
        self, given: Collection[Any], place: Place, *, extra: Collection[str] = (), supplied: Collection[str] = ()
    ) -> None:
        """`extra` keys are valid besides the arguments; `supplied` arguments come from the caller."""
        valid = {*self.parameters, *(key for key in given if self.is_open and isinstance(key, str))}
        for key in sorted(valid.difference(self.parameters, extra, ["num_iters"])):
            if hint := nearest(key, self.parameters, cutoff=0.8):
                place.at(key).warn(f"goes to **kwargs unchecked{hint}; check its spelling", "misspelt-key")
        required = [key for key in self.required if key not in supplied]
        check_keys(given, valid.difference(supplied).union(extra), required, place)

    def takes_text(self, key: str) -> bool:
        parameter = self.parameters.get(key)
        return parameter is not None and (isinstance(parameter.default, str) or parameter.annotation in (str, "str"))

    def check_for(self, key: str) -> values.Check | DurationCheck | None:
        """Return the check that the argument's annotation names."""
        return _annotated_check(self.parameters[key].annotation) if key in self.parameters else None

    def checked(self, key: str, value: Any, place: Place, timeline: Timeline = _NO_RUN) -> Any:
        """Return `value` as the argument wants it, by its annotation or else by the type of its default."""
        parameter = self.parameters.get(key, Parameter("unnamed", Parameter.KEYWORD_ONLY))
        default = parameter.default
        if value is None and default is None:
            return None
        if check := self.check_for(key):
            return check(value, place, timeline) if isinstance(check, DurationCheck) else check(value, place)
        if isinstance(default, bool):
            return values.flag(value, place)
        if self.takes_text(key):
            return value
        if isinstance(default, (int, float)) and isinstance(value, (str, int, float)):
            number = values.number(value, place)
            return float(number) if isinstance(default, float) else number
        if isinstance(value, (list, tuple)):
            return [values.with_numbers(item) for item in value]
        return values.with_numbers(value)


def _annotated_check(annotation: Any) -> values.Check | DurationCheck | None:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Union and arguments[1:] == (type(None),):
        return _annotated_check(arguments[0])
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return partial(values.one_of, arguments)
    # Other packages annotate too, and their metadata is not a check.
    if origin is Annotated and getattr(arguments[1], "__module__", "").startswith("paddle_lr."):
        return arguments[1]
    return None


@cache
def schema_of(cls: type) -> Schema:
    signatures: list[list[Parameter]] = []
    for parent in cls.__mro__[:-1]:
        if "__init__" in vars(parent):
            init = vars(parent)["__init__"]
            signatures.append(list(inspect.signature(getattr(init, "annotated_init", init)).parameters.values())[1:])
            if not _has_kwargs(signatures[-1]):
                break
    parameters: dict[str, Parameter] = {}
    for signature in reversed(signatures):
        parameters.update({parameter.name: parameter for parameter in signature if _is_keyword(parameter)})
    keywords = filter(_is_keyword, signatures[0])
    required = tuple(parameter.name for parameter in keywords if parameter.default is parameter.empty)
    return Schema(parameters, required, _has_kwargs(signatures[0]))


def _has_kwargs(signature: list[Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in signature)


def _is_keyword(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
