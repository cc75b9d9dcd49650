"""The kinds of value that arguments take. Each is a type, annotated with the function that checks it."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, Callable, Union

from .errors import Place, shown, unknown
from .scalars import number_in

Check = Callable[[Any, Place], Any]

_LARGEST_WHOLE = 2**63


def exact(value: Union[float, Fraction]) -> Fraction:
    """Return the fraction that a user meant by a float, so that 0.29 of 100 is 29 and a third of 300 is 100."""
    if isinstance(value, Fraction):
        return value
    return Fraction(value).limit_denominator(10**9) or Fraction(value)


def with_numbers(value: Any) -> Any:
    """Return `value`, or the number that it spells. Other YAML readers hand over `1e-3` as text."""
    spelled = number_in(value.strip()) if isinstance(value, str) else None
    return value if spelled is None else spelled


def number(value: Any, place: Place) -> float:
    value = with_numbers(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise place.error(f"expected a number, got {shown(value)}")
    if isinstance(value, numbers.Integral):
        if abs(int(value)) > _LARGEST_WHOLE:
            raise place.error("the number is too large")
        return int(value)
    if not math.isfinite(value):
        raise place.error(f"must be finite, got {value}")
    return float(value)


def non_negative(value: Any, place: Place) -> float:
    value = number(value, place)
    if value < 0:
        raise place.error(f"must not be negative, got {value}")
    return value


def rate(value: Any, place: Place) -> float:
    return float(non_negative(value, place))


def positive(value: Any, place: Place) -> float:
    value = number(value, place)
    if value <= 0:
        raise place.error(f"must be greater than 0, got {value}")
    return value


def share(value: Any, place: Place) -> float:
    value = number(value, place)
    if not 0 <= value <= 1:
        raise place.error(f"must be between 0 and 1, got {value}")
    return float(value)


def below_one(value: Any, place: Place) -> float:
    value = share(value, place)
    if value == 1:
        raise place.error("must be below 1")
    return value


def whole(minimum: int) -> Check:
    def check(value: Any, place: Place) -> int:
        value = number(value, place)
        if value < minimum or value != int(value):
            raise place.error(f"must be a whole number of at least {minimum}, got {value}")
        return int(value)

    return check


def flag(value: Any, place: Place) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise place.error(f"expected true or false, got {shown(value)}")
    return word in ("true", "1")


def function(value: Any, place: Place) -> Callable[..., Any]:
    if not callable(value):
        raise place.error(f"expected a Python function, which a file cannot hold; got {shown(value)}")
    return value


def text(value: Any, place: Place) -> str:
    if not isinstance(value, str):
        raise place.error(f"expected text, got {shown(value)}")
    return value


def regex(value: Any, place: Place) -> re.Pattern[str]:
    try:
        return re.compile(text(value, place))
    except (OverflowError, RecursionError, re.error) as error:
        raise place.error(f"{shown(value)} is not a regular expression: {error}") from None


def one_of(names: Iterable[str], value: Any, place: Place, kind: str = "value") -> str:
    """Return the name that `value` spells, in any letter case unless that leaves two."""
    names = list(names)
    if isinstance(value, str):
        matches = [value] if value in names else [name for name in names if name.lower() == value.strip().lower()]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise place.error(f"{shown(value)} could be {' or '.join(matches)}; match the letter case")
    raise place.error(unknown(kind, value, names))


def mapping(value: Any, place: Place) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise place.error(f"expected a mapping of keys to values, got {shown(value)}")
    return value


def setting(config: Mapping[str, Any], path: str) -> Any:
    """Return the value at a path such as `Global.epochs`, or None."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def list_of(check_item: Check) -> Check:
    def check(value: Any, place: Place) -> list[Any]:
        if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable):
            raise place.error(f"expected a list, such as [1, 2]; got {shown(value)}")
        return [check_item(item, place.at(index)) for index, item in enumerate(value)]

    return check


Rate = Annotated[float, rate]
Rates = Annotated[Sequence[float], list_of(rate)]
NonNegative = Annotated[float, non_negative]
Positive = Annotated[float, positive]
Share = Annotated[float, share]
Count = Annotated[int, whole(0)]
PositiveCount = Annotated[int, whole(1)]
LastEpoch = Annotated[int, whole(-1)]
Function = Annotated[Callable[[int], float], function]
