import pickle
from types import SimpleNamespace

import pytest

from paddle_lr import convert_example

TEMPLATE = SimpleNamespace(wrap_one_example=lambda example: [f"{example} It was", {"label": 1}])
WRAPPER = SimpleNamespace(tokenize_one_example=lambda wrapped: {"tokens": wrapped[0].split()})


@pytest.mark.parametrize(
    ("verbalizer", "tokens"),
    [
        (None, ["fine", "It", "was"]),
        (SimpleNamespace(), ["fine", "It", "was"]),
        (SimpleNamespace(wrap_one_example=str.upper), ["FINE", "It", "was"]),
    ],
)
def test_the_wrapping_protocol(verbalizer, tokens):
    features = convert_example("fine", TEMPLATE, WRAPPER, verbalizer)
    assert features == {"tokens": tokens, "label": 1} == pickle.loads(pickle.dumps(features))
    assert (features.tokens, features.label) == (tokens, 1)
    assert not hasattr(features, "mask")


def test_a_wrapping_template_needs_its_wrapper():
    with pytest.raises(TypeError, match="tokenizer_wrapper"):
        convert_example("fine", TEMPLATE)


@pytest.mark.nlp
def test_todays_templates(write):
    from paddlenlp.prompt import ManualTemplate, ManualVerbalizer
    from paddlenlp.transformers import BertTokenizer

    tokenizer = BertTokenizer(str(write("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfine\nwas\nbad\ngood\n", "vocab.txt")))
    template = ManualTemplate("{'text': 'text'}{'hard': 'was'}{'mask'}", tokenizer, 16)
    verbalizer = ManualVerbalizer({"no": "bad", "yes": "good"}, tokenizer)
    example = {"text": "fine", "labels": "yes"}
    features = convert_example(example, template, verbalizer=verbalizer)
    assert (features.input_ids, features["masked_positions"], features.labels) == ([2, 5, 6, 4, 3], [3], 1)
    assert convert_example(example, template).labels == example["labels"] == "yes"
    assert convert_example(example | {"labels": 0}, template, verbalizer=verbalizer).labels == 0
    with pytest.raises(ValueError, match="no label 'maybe'"):
        convert_example(example | {"labels": "maybe"}, template, verbalizer=verbalizer)
