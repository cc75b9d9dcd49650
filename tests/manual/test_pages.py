import importlib.util
import json
import logging
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_lr
from paddle_lr import custom_lr, from_config
from paddle_lr.config.timeline import Timeline
from paddle_lr.integrations.suite_scripts.guard import Takeovers
from paddle_lr.integrations.suite_scripts.takeover import Host, Takeover

from ..suite_scripts.running import SCRIPTS
from ..support import ROOT, start_isolated
from .pages import FRAGMENT, PAGES, blocks_of, is_shown, outputs_of

SUITES = ROOT / "docs/guides/suites.md"
TRANSLATIONS = [page for page in PAGES if page.name.endswith(".zh-CN.md")]
# The numbers of PicoDet's shipped config.
PICODET = {
    "epoch": 300,
    "TrainReader": {"batch_size": 64},
    "LearningRate": {
        "base_lr": 0.32,
        "schedulers": [{"name": "CosineDecay", "max_epochs": 300}, {"name": "LinearWarmup", "steps": 300}],
    },
}
# The real trainer of paddledet, with the options of PaddleDetection's script.
TRAIN_DETECTION = f"""
import runpy, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
sys.argv[1:] = [options["-c"], str(int(options.get("-r", "-1").split("/")[-1]) + 1)]
sys.path.insert(0, {str(SCRIPTS)!r})
runpy.run_path({str(SCRIPTS / "train_detection.py")!r}, run_name="__main__")
"""


def case(page):
    text, marks = "".join(block.code for block in blocks_of(page)), []
    marks += [pytest.mark.nlp] * bool(re.search("import datasets|from paddlenlp", text))
    marks += [pytest.mark.slow] * bool(re.search("(?m)^python |^paddle-lr schema", text))
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


def has_code(page):
    return any(block.language in ("python", "sh") for block in blocks_of(page))


@pytest.mark.usefixtures("clean_registries")
@pytest.mark.parametrize(
    "page", [case(page) for page in filter(has_code, PAGES) if page not in (FRAGMENT, SUITES, *TRANSLATIONS)]
)
def test_a_page_runs_as_pasted_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for shown, printed in outputs_of(page):
        assert is_shown(shown, printed), printed


@pytest.mark.skipif(not importlib.util.find_spec("ppdet"), reason="run `make test-suites`")
def test_the_guide_for_paddledetection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"tools/train.py": TRAIN_DETECTION, "configs/picodet/picodet_s_320_coco_lcnet.yml": json.dumps(PICODET)}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    Path("ppdet").mkdir()
    monkeypatch.setenv("BATCH_SIZE", "4")
    for shown, printed in outputs_of(SUITES):
        assert is_shown(shown, printed), printed
    weights = json.loads(Path("weights0.json").read_text())
    assert (np.diff(weights, axis=0) != 0).tolist() == [[False, True]] * 5 + [[True, True]] * 2


def test_the_readmes_finding_is_what_a_script_logs(caplog):
    host = Host(Timeline.given(16, 3), 2, logging.getLogger("suite"), None)
    Takeover(Takeovers(), {**PICODET, "epoch": 3}, host)
    assert " ".join(blocks_of(ROOT / "README.md", "text")[1].code.split()) in caplog.text


def test_another_output_is_noticed():
    assert is_shown("a 0.50\n...\nc\n", "first\na 0.505\nb\nc\n")
    assert not any(
        is_shown("a 0.50\nc\n", other) for other in ("a 0.6\nc\n", "a 0.50\nb\nc\n", "a 0.50\n", "ba 0.50\nc\n")
    )


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda page: page.name)
def test_a_translation_has_the_same_code_outputs_and_headings(page):
    english = page.with_name(page.name.replace(".zh-CN", ""))
    ours, theirs = ([(block.language, block.code) for block in blocks_of(one)] for one in (page, english))
    assert ours == theirs != []
    for pattern in (r"(?m)^#+ ", r"(?m)^\|"):
        assert len({len(re.findall(pattern, one.read_text(encoding="utf-8"))) for one in (page, english)}) == 1


def skeleton():
    """The names of a prompt model, and of a classifier."""
    nn = paddle.nn
    layers = nn.LayerList(nn.TransformerEncoderLayer(2, 1, 2) for _ in range(2))
    plm = nn.LayerDict({"embeddings": nn.Embedding(2, 2), "layers": layers, "norm": nn.LayerNorm(2)})
    return nn.LayerDict({"plm": plm, **{name: nn.Linear(2, 2) for name in ("template", "verbalizer", "classifier")}})


@pytest.mark.parametrize(
    "section", [block.code for page in PAGES for block in blocks_of(page, "yaml") if not block.file]
)
def test_a_section_that_no_script_uses_builds(write, section):
    _, scheduler = from_config(write(section), skeleton(), num_iters=100, global_batch_size=512)
    assert scheduler.lr_at(100) > 0


def test_the_catalogue_is_what_the_code_says():
    page = (ROOT / "docs/reference/catalogue.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(ROOT / "docs/generate.py"))["catalogue"](), "run `make docs`"
    assert [name for name in custom_lr.__all__ if f"`{name}`" not in page] == []


def test_the_readmes_picture_is_drawn_from_its_section(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "docs/images").mkdir(parents=True)
    runpy.run_path(str(ROOT / "docs/generate.py"))["draw_sections"](Path(shutil.copy(ROOT / "README.md", tmp_path)))
    assert "<svg" in (tmp_path / "docs/images/readme.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_outside_the_site_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("mkdocs"), reason="needs the extra docs")
def test_the_site_builds_strictly_with_every_name_and_loads_nothing_from_the_network(tmp_path):
    with start_isolated(sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path, cwd=ROOT) as build:
        assert build.wait() == 0
    pages = "".join(page.read_text(encoding="utf-8") for page in tmp_path.rglob("*.html"))
    names = [*{*paddle_lr.__all__} - {"custom_lr"}, *(f"custom_lr.{name}" for name in custom_lr.__all__)]
    assert [name for name in names if f'id="paddle_lr.{name}"' not in pages] == []
    assert not re.findall(r'<(?:link|script|img)[^>]+"(?:https?:)?//', pages)


def test_a_run_goes_on_from_a_copy_of_an_older_checkpoint(tmp_path):
    def trained(epochs, folder):
        paddle_lr.set_seed(0)
        model, loader = paddle.nn.Linear(1, 1), paddle_lr.create_dataloader(paddle.randn([4, 1]).numpy())
        rate = {"name": "WarmupStableDecay", "learning_rate": 0.1, "warmup": "2 steps", "decay": "50%"}
        config = {"epochs": epochs, "OPTIMIZER": {"name": "AdamW", "learning_rate": rate}}
        run = paddle_lr.Run(config, model, loader, output_dir=tmp_path / folder, keep=None, progress=False)
        first = run.step
        for batch in run:
            run.backward(model(batch).square().mean())
        return first, model.weight.tolist()

    trained(4, "out")
    shutil.copytree(tmp_path / "out/step-8", tmp_path / "longer/step-8")
    assert trained(8, "longer") == (8, trained(8, "whole")[1])
