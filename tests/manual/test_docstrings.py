import doctest
import inspect
import re
import sys

import pytest

import paddle_lr
from paddle_lr import custom_lr
from paddle_lr.config.docstrings import argument_notes

from ..support import ROOT, run

PUBLIC = {name: getattr(module, name) for module in (paddle_lr, custom_lr) for name in module.__all__}
MARKS = {"configure_trainer": pytest.mark.nlp, "configure_suite": pytest.mark.slow}


@pytest.mark.usefixtures("clean_registries")
@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in PUBLIC])
def test_the_example_runs(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, 0)
    assert example.examples and re.search(r"(?m)^ *Example:$", PUBLIC[name].__doc__)
    if name == "configure_suite":  # It changes the process for good, and the script must then build an optimizer.
        run(sys.executable, "-c", "".join(line.source for line in example.examples) + "import os; os._exit(0)")
    else:
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - {"custom_lr", "Scheduler"}))
def test_each_argument_is_explained_and_the_signature_is_plain(name):
    signature = inspect.signature(PUBLIC[name])
    assert signature.parameters.keys() - {"last_epoch", "verbose"} <= argument_notes(PUBLIC[name]).keys()
    assert not re.search("Annotated| at 0x", str(signature))


@pytest.mark.slow
def test_a_type_checker_takes_durations_and_not_text_as_a_learning_rate(write):
    api = pytest.importorskip("mypy.api")
    script = write(
        """
        from paddle_lr import custom_lr
        custom_lr.WarmupCosine(0.1, warmup="10%")
        custom_lr.MultiStepDecay(0.1, milestones=["2 epochs", 900])
        custom_lr.WarmupCosine("high")
        """,
        "script.py",
    )
    report = api.run([str(script), "--config-file", str(ROOT / "pyproject.toml"), "--follow-imports=silent"])[0]
    assert re.findall(r"script.py:(\d): error: (\w+)", report) == [("4", "Argument")]
