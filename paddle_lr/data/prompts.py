"""`convert_example`: one example through a prompt template."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from ..config.errors import shown


class Features(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"no feature {key!r}; there are {list(self)}") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value


def convert_example(example: Any, template: Any, tokenizer_wrapper: Any = None, verbalizer: Any = None) -> Features:
    """Encode one example for prompt tuning. The result is a `dict` whose keys are also attributes.

    Args:
        example: One sample of the dataset.
        template: A template of `paddlenlp.prompt`, which is called with the example. With a `tokenizer_wrapper`, it is
            one that has `wrap_one_example`.
        tokenizer_wrapper: An object with `tokenize_one_example`, which gets what `template.wrap_one_example` gives.
            The result is then updated with the second item of that.
        verbalizer: It turns the label under `labels` into its class index. With a `tokenizer_wrapper`, its
            `wrap_one_example` runs first, if it has one.

    Example:
        >>> import paddle_lr
        >>> def template(example):  # In place of one from paddlenlp.prompt.
        ...     return {"input_ids": [len(word) for word in example["text"].split()]}
        >>> paddle_lr.convert_example({"text": "a fine day"}, template).input_ids
        [1, 4, 3]
    """
    if tokenizer_wrapper is not None:
        if not hasattr(tokenizer_wrapper, "tokenize_one_example"):
            raise TypeError(f"{type(tokenizer_wrapper).__name__} is no tokenizer_wrapper; pass a verbalizer by keyword")
        if hasattr(verbalizer, "wrap_one_example"):
            example = verbalizer.wrap_one_example(example)
        wrapped = template.wrap_one_example(example)
        return Features({**tokenizer_wrapper.tokenize_one_example(wrapped), **wrapped[1]})
    if hasattr(template, "wrap_one_example") and not hasattr(template, "encode"):
        raise TypeError(f"{type(template).__name__} wraps examples without tokenizing them; pass a tokenizer_wrapper")
    features = Features(template(example))
    if "labels" in features and hasattr(verbalizer, "labels_to_ids"):
        features["labels"] = _class_index(features["labels"], verbalizer.labels_to_ids)
    return features


def _class_index(label: Any, indices: Mapping[Any, int]) -> Any:
    if not isinstance(label, (str, numbers.Integral)):
        return label
    if label in indices:
        return indices[label]
    if label in indices.values() and all(isinstance(name, str) for name in indices):
        return label
    raise ValueError(f"the verbalizer has no label {shown(label)}; it has {shown(list(indices))}")
