"""Learning-rate schedules and optimizers for PaddlePaddle, from one YAML section."""

import zlib  # noqa: F401  Paddle 2.6 breaks a zlib that is loaded after it.
from typing import Any

import lazy_loader

__version__ = "0.2.0"

# Names resolve on first use: Paddle takes seconds to import, and reading a config does not need it.
_resolve, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    try:
        globals()[name] = _resolve(name)
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        remedy = "run `pip install paddlepaddle`, or install paddlepaddle-gpu for a GPU"
        raise ModuleNotFoundError(f"paddle_lr.{name} needs PaddlePaddle: {remedy}", name="paddle") from None
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
