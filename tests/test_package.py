import subprocess
import sys

import pytest

import paddle_lr

from .support import ROOT, run


def test_every_public_name_resolves():
    assert {"Run", "custom_lr"} < set(paddle_lr.__all__) <= set(dir(paddle_lr))
    assert all(getattr(paddle_lr, name) is not None for name in paddle_lr.__all__)
    assert not hasattr(paddle_lr, "nothing")


def test_loading_a_config_does_not_import_paddle():
    code = "import sys, paddle_lr; paddle_lr.load_config(sys.argv[1]); print('paddle' in sys.modules)"
    assert run(sys.executable, "-c", code, ROOT / "examples" / "quickstart.yaml").strip() == "False"


def test_without_paddle_one_line_says_what_to_install():
    code = "import sys; sys.modules['paddle'] = None; from paddle_lr import set_seed"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install paddlepaddle" in result.stderr.splitlines()[-1]


@pytest.mark.packaging
def test_the_wheel_works_outside_the_checkout(tmp_path):
    uv = [sys.executable, "-m", "uv"]
    run(*uv, "build", ROOT, "--out-dir", tmp_path, "--python", sys.executable)
    (wheel,) = tmp_path.glob("*.whl")
    run(*uv, "pip", "install", wheel, "--no-deps", "--target", tmp_path / "site", "--python", sys.executable)
    code = (
        "import sys, paddle, paddle_lr;"
        "optimizer, scheduler = paddle_lr.from_config(sys.argv[1], paddle.nn.Linear(1, 1), 10);"
        "print(paddle_lr.__file__, type(optimizer).__name__, scheduler.lr_at(1), paddle_lr.create_dataloader.__name__)"
    )
    output = run(sys.executable, "-c", code, ROOT / "examples" / "quickstart.yaml", cwd=tmp_path / "site")
    assert output.split() == [str(tmp_path / "site/paddle_lr/__init__.py"), "AdamW", "0.1", "create_dataloader"]
