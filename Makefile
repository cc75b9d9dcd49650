# Every target installs what it needs under .venv/. All it takes is Python 3 with venv, and make.
PYTHON ?= python3
UV := .venv/uv/bin/uv
MAIN := .venv/main/bin
OLDEST := .venv/oldest/bin
NEWEST := .venv/newest/bin

# Without cached bytecode, each process that a test starts takes seconds longer to import Paddle.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint test-main test-parallel test-oldest test-newest test-paddle30 test-formers test-nlp3 test-suites test-gpu-build benchmark docs clean

# Paddle and PaddleNLP give these two warnings as they are imported. Neither matters here.
demo: .venv/main/ready
	$(MAIN)/python -W "ignore:No ccache found" -W "ignore:Setuptools is replacing" examples/prompt_tuning/train.py $(ARGS)

check: lint
	OMP_NUM_THREADS=1 $(MAIN)/pytest -q -n 2 -m "not slow and not nlp and not packaging"

# Two at a time, the longest first.
test: lint
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 --output-sync test-main test-parallel test-oldest test-newest test-paddle30 test-suites test-formers test-nlp3

lint: .venv/main/ready
	$(MAIN)/ruff check .
	$(MAIN)/ruff format --check .
	$(MAIN)/mypy
	$(MAIN)/lint-imports --no-cache --no-logo

test-main: .venv/main/ready
	$(MAIN)/pytest -q --ignore tests/parallel

test-parallel: .venv/main/ready
	$(MAIN)/pytest -q tests/parallel

# What computes with tensors or arrays, or stores them.
NUMERIC_TESTS := tests/builders tests/checkpoint tests/custom_lr tests/data tests/engine tests/optim tests/run \
	tests/integrations tests/test_devices.py tests/test_finder.py tests/test_scripts.py tests/parallel/test_parts.py

# Also what depends on Paddle's ranks, and quick tests that take the other modules through Python 3.9.
test-oldest: .venv/oldest/ready
	$(OLDEST)/pytest -q -m "not nlp and not once" $(NUMERIC_TESTS) tests/test_launcher.py \
		tests/parallel/test_modes.py tests/parallel/test_defaults.py \
		tests/config tests/suites tests/cli/test_check.py tests/test_interface.py

# The checkpoints and the gathering of several ranks use NumPy too.
test-newest: .venv/newest/ready
	$(NEWEST)/pytest -q -m "not nlp and not once" $(NUMERIC_TESTS) tests/test_launcher.py \
		tests/parallel/test_checkpoints.py::test_a_run_goes_on_in_another_layout \
		tests/parallel/test_checkpoints.py::test_master_weights_are_kept

test-paddle30: .venv/paddle30/ready
	.venv/paddle30/bin/pytest -q -m "not slow and not nlp and not packaging and not once" --ignore tests/manual
	.venv/paddle30/bin/pytest -q tests/parallel/test_run.py -k "v2 or dp-"

test-formers: .venv/formers/ready
	.venv/formers/bin/pytest -q -m trainers tests/integrations

test-nlp3: .venv/nlp3/ready
	.venv/nlp3/bin/pytest -q -m nlp tests/integrations

test-suites: .venv/suites/ready
	.venv/suites/bin/pytest -q tests/suite_scripts/test_real_trainers.py tests/suite_scripts/test_paddlex.py \
		tests/manual/test_pages.py::test_the_guide_for_paddledetection

# Opt-in: it downloads over 1 GB. With a GPU it runs our optimizers there; without one it checks what it can.
test-gpu-build: .venv/gpu/ready
	.venv/gpu/bin/pytest -q -rs tests/engine --ignore tests/engine/test_two_ranks.py

benchmark: .venv/main/ready
	for script in benchmarks/*.py; do $(MAIN)/python $$script || exit 1; done

docs: .venv/main/ready
	$(MAIN)/python docs/generate.py
	NO_MKDOCS_2_WARNING=1 $(MAIN)/mkdocs build --strict
	$(MAIN)/python docs/check_site.py

clean:
	rm -rf .venv site

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

.venv/main/ready: setup.py | $(UV)
	$(UV) venv --quiet --clear --python ">=3.10,<3.13" .venv/main
	$(UV) pip install --quiet --python $(MAIN)/python --editable ".[cpu,nlp,fused,docs,dev]" paddlepaddle==3.3.1
	touch $@

# uv downloads Python 3.9 if there is none. PYENV_VERSION lets it find one that pyenv holds.
.venv/oldest/ready: setup.py | $(UV)
	PYENV_VERSION=3.9 $(UV) venv --quiet --clear --python 3.9 .venv/oldest
	$(UV) pip install --quiet --python $(OLDEST)/python --editable ".[cpu,fused]" paddlepaddle==2.6.2 hypothesis pytest
	touch $@

# PaddleNLP holds the main environment to NumPy 1, and Python 3.9 the oldest one to 2.0. NVRTC compiles the CUDA kernels here.
.venv/newest/ready: setup.py | $(UV)
	$(UV) venv --quiet --clear --python ">=3.11,<3.13" .venv/newest
	$(UV) pip install --quiet --python $(NEWEST)/python --editable ".[cpu,fused]" paddlepaddle==3.3.1 "numpy>=2.4" hypothesis pytest \
		"nvidia-cuda-nvrtc-cu12; sys_platform == 'linux'"
	touch $@

# Paddle 3.0's fleet needs the older protobuf, and its GradScaler the older NumPy.
.venv/paddle30/ready: setup.py | $(UV)
	PYENV_VERSION=3.13 $(UV) venv --quiet --clear --python 3.13 .venv/paddle30
	$(UV) pip install --quiet --python .venv/paddle30/bin/python --editable ".[cpu,fused,plot]" paddlepaddle==3.0.0 "protobuf<6" \
		"numpy<2.4" hypothesis jsonschema pytest safetensors scikit-learn
	touch $@

.venv/formers/ready: setup.py | $(UV)
	$(UV) venv --quiet --clear --python ">=3.10,<3.13" .venv/formers
	$(UV) pip install --quiet --python .venv/formers/bin/python --editable ".[cpu,formers]" paddlepaddle==3.3.1 hypothesis pytest
	touch $@

# PaddleNLP 3.0 needs the same bounds as the release in the extra nlp.
.venv/nlp3/ready: setup.py | $(UV)
	$(UV) venv --quiet --clear --python ">=3.10,<3.13" .venv/nlp3
	$(UV) pip install --quiet --python .venv/nlp3/bin/python --editable ".[cpu]" paddlepaddle==3.3.1 paddlenlp==3.0.0b4 \
		"huggingface_hub<1" "aistudio_sdk<0.3" "pyarrow<26" "datasets>=3" "numpy<2" pip hypothesis pytest
	touch $@

# The suites pin old packages that no longer install, so we list what their trainers import.
.venv/suites/ready: setup.py | $(UV)
	$(UV) venv --quiet --clear --python ">=3.10,<3.12" .venv/suites
	$(UV) pip install --quiet --python .venv/suites/bin/python --editable ".[cpu]" paddlepaddle==3.3.1 hypothesis pytest \
		"numpy<2" "setuptools<80" "opencv-python-headless<4.11" av decord filelock pandas pycocotools scikit-image \
		scikit-learn shapely terminaltables typeguard visualdl paddlex==3.8.0
	$(UV) pip install --quiet --python .venv/suites/bin/python --no-deps paddledet==2.6.0 paddleseg==2.8.0 ppvideo==2.3.1
	touch $@

# Paddle 2.6.2's GradScaler fails with the newest NumPy.
.venv/gpu/ready: setup.py | $(UV)
	$(UV) venv --quiet --clear --python ">=3.10,<3.13" .venv/gpu
	$(UV) pip install --quiet --python .venv/gpu/bin/python --editable ".[fused,cuda12]" paddlepaddle-gpu==2.6.2 \
		"numpy<2.3" setuptools nvidia-cuda-nvrtc-cu12 hypothesis pytest
	touch $@
