import re
import runpy
import shlex

import paddle
import pytest

import paddle_lr
from paddle_lr import create_dataloader, custom_lr, from_config
from paddle_lr.cli.main import main

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def skeleton():
    """The names of a prompt model."""
    nn = paddle.nn
    layers = nn.LayerList(nn.TransformerEncoderLayer(2, 1, 2) for _ in range(2))
    plm = nn.LayerDict({"embeddings": nn.Embedding(2, 2), "layers": layers, "norm": nn.LayerNorm(2)})
    return nn.LayerDict({"plm": plm, **{name: nn.Linear(2, 2) for name in ("template", "verbalizer", "classifier")}})


@pytest.mark.parametrize("section", [snippet for page in PAGES for snippet in snippets(page, "yaml")])
def test_each_section_builds(write, section):
    _, scheduler = from_config(write(section), skeleton(), num_iters=100, global_batch_size=512)
    assert scheduler.lr_at(100) > 0


@pytest.fixture
def script(write, tmp_path, monkeypatch):
    """Run a page's snippet beside the README's config, and give its names."""
    write(snippets(PAGES[0], "yaml")[0], "config.yaml")
    monkeypatch.chdir(tmp_path)

    def run(page, index=0):
        paddle_lr.set_seed(0)
        samples = paddle.arange(14, dtype="float32").reshape([7, 2]).numpy()
        names = {"model": paddle.nn.Linear(2, 2), "samples": samples, "loader": create_dataloader(samples, "train", 7)}
        exec(snippets(ROOT / page, "python")[index], names := {**names, "paddle_lr": paddle_lr})
        return names

    return run


@pytest.mark.parametrize("page", ["README.md", "docs/run.md"])
def test_a_run_trains_and_is_then_finished(script, page):
    first, second = script(page), script(page)
    assert first["run"].step == second["run"].step == 10 and first["run"].scheduler.lr_at(1) == 3e-4
    assert first["model"].bias.tolist() == second["model"].bias.tolist() != [0, 0]


def test_the_loop_of_ones_own_trains(script):
    assert script("docs/integrations.md", -1)["scheduler"].last_epoch == 10


@pytest.mark.nlp
def test_the_stream_mixes_its_files(script, write):
    for name in "ab":
        write(f'{{"text": "{name}"}}\n' * 1000, f"{name}.jsonl")
    texts = [text for batch in script("docs/distributed.md", 1)["loader"] for text in batch]
    assert texts.count("a") / len(texts) == pytest.approx(0.75, abs=0.05)


def test_the_first_loop_trains(script):
    assert (script("docs/start.md")["model"].bias.numpy() < 0).all()


def test_the_averaged_weights_are_exported(script):
    model = script("docs/averaging.md")["model"]
    assert paddle.load("averaged.pdparams")["bias"].numpy() == pytest.approx(0.1 * model.bias.numpy())


def test_the_finder_suggests(script):
    assert 1e-4 < script("docs/finder.md")["result"].suggestion < 1


def test_the_commands_run(script):
    lines = [line for page in PAGES for text in snippets(page, "sh") for line in text.splitlines()]
    # A suite's script needs the suite; see tests/suite_scripts.
    lines = [line for line in lines if "paddle-lr" in line and "tools/train.py" not in line]
    commands = [shlex.split(line.replace("examples/", f"{ROOT}/examples/")) for line in lines]
    assert {main(words[1:]) for words in commands} == {0}


def test_the_evaluation_loop_gathers(script):
    assert script("docs/distributed.md")["results"] == [1, 5, 9, 13, 17, 21, 25]


def test_the_checkpointing_loop_resumes(script):
    first, second = script("docs/checkpoints.md"), script("docs/checkpoints.md")
    assert second["extra"] == {"epoch": 2}
    assert first["model"].weight.tolist() == second["model"].weight.tolist()


@pytest.mark.usefixtures("clean_registries")
def test_the_custom_scheduler_builds():
    names = {}
    exec(snippets(ROOT / "docs/schedulers.md", "python")[0], names)
    assert names["scheduler"].lr_at(50) == 0.05


@pytest.mark.usefixtures("clean_registries")
def test_the_custom_optimizer_takes_groups(script):
    names = script("docs/optimizers.md")
    (names["model"].bias * 9).sum().backward()
    names["optimizer"].step()
    assert names["model"].bias.tolist() == [-0.5, -0.5]


def test_the_printed_table_is_what_the_code_says(write):
    page = ROOT / "docs/groups.md"
    optimizer, scheduler = from_config(write(snippets(page, "yaml")[0]), skeleton(), 100, global_batch_size=256)
    scheduler.step(500)
    assert snippets(page, "text")[0] == f"{paddle_lr.describe(optimizer)}\n"


def test_the_catalogue_is_what_the_code_says():
    page = (ROOT / "docs/catalogue.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(str(ROOT / "docs/generate.py"))["catalogue"](), "run `make docs`"
    assert [name for name in custom_lr.__all__ if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
