import re

import paddle
import pytest

from paddle_lr import create_dataloader, custom_lr, from_config

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def skeleton():
    """The names of a prompt model."""
    nn = paddle.nn
    layers = nn.LayerList(nn.LayerNorm(2) for _ in range(2))
    plm = nn.LayerDict({"embeddings": nn.Embedding(2, 2), "layers": layers, "norm": nn.LayerNorm(2)})
    return nn.LayerDict({"plm": plm, **{name: nn.Linear(2, 2) for name in ("template", "verbalizer", "classifier")}})


@pytest.mark.parametrize("section", [snippet for page in PAGES for snippet in snippets(page, "yaml")])
def test_each_section_builds(write, section):
    _, scheduler = from_config(write(section), skeleton(), num_iters=100, global_batch_size=512)
    assert scheduler.lr_at(100) > 0


@pytest.fixture
def script(write, tmp_path, monkeypatch):
    """Run a page's first snippet beside the README's config, and give its names."""
    write(snippets(PAGES[0], "yaml")[0], "config.yaml")
    monkeypatch.chdir(tmp_path)

    def run(page):
        samples = paddle.arange(14, dtype="float32").reshape([7, 2]).numpy()
        names = {"model": paddle.nn.Linear(2, 2), "samples": samples, "loader": create_dataloader(samples)}
        exec(snippets(ROOT / page, "python")[0], names)
        return names

    return run


def test_the_readmes_loop_trains(script):
    assert (script("README.md")["model"].bias.numpy() < 0).all()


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


def test_every_scheduler_is_in_the_catalogue():
    page = (ROOT / "docs/schedulers.md").read_text(encoding="utf-8")
    assert [name for name in custom_lr.__all__ if f"`{name}`" not in page] == []
