import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

setup(
    name="paddle_lr",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "paddle_lr/__init__.py").read_text(encoding="utf-8"))[0],
    description="Learning-rate schedules and optimizers for PaddlePaddle, from one YAML section",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_packages(include=["paddle_lr", "paddle_lr.*"]),
    package_data={"paddle_lr": ["py.typed", "__init__.pyi", "optim/kernels/*.cu"]},
    python_requires=">=3.9",
    # Paddle is an extra: its CPU and GPU builds install the same package, so requiring one would replace the other.
    install_requires=[
        "fasteners>=0.18",
        "lazy_loader>=0.4",
        "numpy",
        "orjson>=3.6",
        "prettytable>=3",
        "PyYAML>=5.1",
        "tqdm",
        "wrapt>=1.15",
        "xxhash>=2",
    ],
    entry_points={"console_scripts": ["paddle-lr = paddle_lr.cli.main:main"]},
    extras_require={
        # Paddle imports setuptools without requiring it.
        "cpu": ["paddlepaddle>=2.6.2,<3.4", "setuptools"],
        # PaddleNLP 2.8.1 does not import without these bounds.
        "nlp": [
            "paddlenlp==2.8.1",
            "huggingface_hub<1",
            "aistudio_sdk<0.3",
            "pyarrow<26",
            "datasets>=3",
            "numpy<2",
            "setuptools",
            "pip",
        ],
        # PaddleFormers needs a newer aistudio_sdk than PaddleNLP takes, so the two cannot share an environment.
        "formers": ["paddleformers==1.2.0", "pyarrow<26", "setuptools", "pip"],
        "plot": ["matplotlib>=3.6"],
        "fused": ["numba"],
        # One for each version of CUDA that Paddle is built for.
        **{f"cuda{version}": [f"cupy-cuda{version}x>=13,<15"] for version in (11, 12, 13)},
        # The theme does not work with MkDocs 2.
        "docs": ["mkdocs>=1.6,<2", "mkdocs-material", "mkdocstrings-python"],
        "dev": [
            "hypothesis",
            "import-linter",
            "jsonschema",
            "matplotlib",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "safetensors",
            "scikit-learn",
            "scipy",
            "types-PyYAML",
            "uv",
        ],
    },
)
