PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
SGLANG_VENV ?= $(VENV)-sglang
SGLANG_PYTHON := $(abspath $(SGLANG_VENV))/bin/python
PIP := -m pip install --quiet $(PIP_FLAGS)
PIP_INSTALL := $(BIN)/python $(PIP) --constraint constraints.txt

.PHONY: install install-sglang demo demo-sglang test test-sglang test-megatron-0.19 test-slow lint
.PHONY: bench bench-moe bench-scale bench-gkd bench-sync gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

$(VENV)/.bench-installed: $(VENV)/.installed
	$(PIP_INSTALL) --editable '.[bench]'
	touch $@

# SGLang for a CPU. Its own dependencies would bring in CUDA, so the first file lists those that it needs here.
install-sglang: $(SGLANG_VENV)/.installed

$(SGLANG_VENV)/.installed: requirements/sglang-cpu.txt requirements/sglang-cpu-no-deps.txt
	test -x $(SGLANG_PYTHON) || $(PYTHON) -m venv $(SGLANG_VENV)
	$(SGLANG_PYTHON) $(PIP) --requirement requirements/sglang-cpu.txt
	$(SGLANG_PYTHON) $(PIP) --no-deps --requirement requirements/sglang-cpu-no-deps.txt
	touch $@

demo-sglang: install install-sglang
	$(BIN)/megatron-rl train examples/demo_sglang.yaml rollout.sglang.python=$(SGLANG_PYTHON)

demo: install
	$(BIN)/megatron-rl train examples/demo.yaml

# Ranks spend much of a test waiting for each other, so two files run at a time.
test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-sglang: install install-sglang
	SGLANG_PYTHON=$(SGLANG_PYTHON) $(BIN)/python -m pytest -m sglang tests/sglang

# Python 3.12 gets megatron-core 0.19. Its wheel also runs on 3.11, so it is laid over whichever release is installed.
MEGATRON_19 := $(abspath $(VENV))/megatron-0.19

$(MEGATRON_19)/.installed: $(VENV)/.installed
	$(BIN)/python $(PIP) --no-deps --upgrade --target $(MEGATRON_19) --python-version 3.12 --ignore-requires-python megatron-core==0.19.2
	$(BIN)/python $(PIP) --no-deps --upgrade --target $(MEGATRON_19) triton==3.9.0
	touch $@

test-megatron-0.19: $(MEGATRON_19)/.installed
	PYTHONPATH=$(MEGATRON_19) $(BIN)/python -W ignore -c 'import megatron.core as core; assert core.__version__.startswith("0.19")'
	PYTHONPATH=$(MEGATRON_19) $(BIN)/python -m pytest -m '' tests/engine/test_parity.py tests/engine/checkpoint tests/kernels/test_triton.py

test-slow: install
	$(BIN)/python -m pytest -m slow --numprocesses 2 --dist loadfile

# mypy reads the built tree, where losses/ and bridges/ stand inside the package.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed
	$(BIN)/python setup.py --quiet build_py --build-lib build/typed
	cd build/typed && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p megatron_rl

bench: $(VENV)/.bench-installed
	$(BIN)/python -m benchmarks.policy_update $(ARGS)

bench-moe: install
	$(BIN)/python -m benchmarks.moe_update

bench-scale: install
	$(BIN)/python -m benchmarks.head_memory
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.group_overhead
	$(BIN)/python -m benchmarks.driver_scale

bench-gkd: install
	$(BIN)/python -m benchmarks.gkd_memory

bench-sync: install install-sglang
	$(BIN)/python -m benchmarks.weight_sync --python $(SGLANG_PYTHON)

# It installs nothing, so that it runs without a network: PYTHON must have the packages, but need not have this one.
gpu-check:
	rm -rf build/gpu-check && mkdir -p build/gpu-check
	cp -R benchmarks tests megatron_rl build/gpu-check && cp -R losses bridges build/gpu-check/megatron_rl
	cd build/gpu-check && $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
