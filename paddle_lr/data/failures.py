"""Getting an error out of a loader's worker. Paddle turns it into one about a queue, or waits for ever."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
import paddle


class WorkerError(RuntimeError):
    """Its text is the traceback in the worker."""


class Failure:
    """An error on its way from a worker to the loop."""

    def __init__(self, error: BaseException) -> None:
        self._traceback = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        self._pickled: bytes | None = None
        for form in (error, _WithoutConstructor(error)):
            with suppress(Exception):
                pickled = pickle.dumps(form)
                is_faithful = str(pickle.loads(pickled)) == str(error)  # It never is if the text has an address.
                self._pickled = pickled
                if is_faithful:
                    break

    def raise_here(self) -> NoReturn:
        in_worker = WorkerError(f"a worker of the loader failed:\n{self._traceback}")
        if self._pickled is None:
            raise in_worker
        raise pickle.loads(self._pickled) from in_worker


class _WithoutConstructor:
    """Pickle calls an error's constructor with its message, which many constructors do not take."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self._error), self._error.args), vars(self._error)


def _blank(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return cls.__new__(cls, *args)


class _TrialPickler(ForkingPickler):
    has_other_arrays = False

    def reducer_override(self, value: Any) -> Any:
        """Leave out the arrays of numbers, which are large, and always arrive."""
        if _is_not_numbers(value):
            self.has_other_arrays = True
        elif isinstance(value, (np.ndarray, paddle.Tensor)):
            return int, ()
        return NotImplemented


def require_picklable(batch: Any) -> None:
    pickler = _TrialPickler(io.BytesIO())
    try:
        pickler.dump(batch)
        if pickler.has_other_arrays:
            _require_numbers(batch)
    except Exception as error:
        raise TypeError(
            f"a batch cannot be sent from a worker: {error}. Make it of arrays of numbers, lists and text"
        ) from error


def _is_not_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "biufc"


def _require_numbers(value: Any) -> None:
    """Paddle makes a tensor of each array in the batch's lists and mappings."""
    if _is_not_numbers(value):
        raise TypeError(f"it has an array of {value.dtype}")
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            _require_numbers(item)
