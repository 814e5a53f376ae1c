PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
SGLANG_VENV ?= $(VENV)-sglang
SGLANG_PYTHON := $(abspath $(SGLANG_VENV))/bin/python
PIP := -m pip install --quiet $(PIP_FLAGS)
PIP_INSTALL := $(BIN)/python $(PIP) --constraint constraints.txt

.PHONY: install install-sglang demo demo-sglang test test-sglang test-megatron-0.19 test-slow rehearse rehearse-demo lint docs
.PHONY: same-gradients bench bench-moe bench-variants bench-hybrid bench-scale bench-gkd bench-sync bench-async bench-saves bench-counts gpu-check gpu-check-wheels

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
	SGLANG_PYTHON=$(SGLANG_PYTHON) $(BIN)/python -m pytest -m 'sglang and not large' tests/sglang $(ARGS)

# torch for a CPU comes without Triton. It stands apart, so that the other tests run without it, as a laptop does.
# flash-linear-attention's kernels are written in Triton, and lie beside it.
TRITON := $(abspath $(VENV))/triton
PRETEND := PYTHONPATH=$(TRITON) TRITON_INTERPRET=1

$(TRITON)/.installed: $(VENV)/.installed
	$(BIN)/python $(PIP) --no-deps --upgrade --target $(TRITON) triton==3.9.0 fla-core==0.6.2
	touch $@

rehearse: $(TRITON)/.installed
	$(PRETEND) $(BIN)/python -m pytest -m 'rehearsal and not large' tests/rehearsal --numprocesses 2 $(ARGS)

rehearse-demo: $(TRITON)/.installed
	$(PRETEND) $(BIN)/python -m tests.support.pretend_gpu.launch --twins train examples/demo.yaml device=cuda output_dir=outputs/rehearse-demo $(ARGS)

# Python 3.12 gets megatron-core 0.19. Its wheel also runs on 3.11, so it is laid over whichever release is installed.
MEGATRON_19 := $(abspath $(VENV))/megatron-0.19

$(MEGATRON_19)/.installed: $(VENV)/.installed
	$(BIN)/python $(PIP) --no-deps --upgrade --target $(MEGATRON_19) --python-version 3.12 --ignore-requires-python megatron-core==0.19.2
	touch $@

test-megatron-0.19: $(MEGATRON_19)/.installed $(TRITON)/.installed
	PYTHONPATH=$(MEGATRON_19):$(TRITON) $(BIN)/python -W ignore -c 'import megatron.core as core; assert core.__version__.startswith("0.19")'
	PYTHONPATH=$(MEGATRON_19):$(TRITON) $(BIN)/python -m pytest -m 'not large' tests/model/test_parity.py tests/checkpoint tests/kernels/test_triton.py tests/kernels/test_fused.py tests/kernels/test_ordered.py tests/kernels/test_recurrent_triton.py tests/kernels/test_sparse_attention.py $(ARGS)
	PYTHONPATH=$(MEGATRON_19):$(TRITON) TRITON_INTERPRET=1 $(BIN)/python -m pytest -m rehearsal tests/rehearsal/test_layouts.py

test-slow: install
	$(BIN)/python -m pytest -m slow --numprocesses 2 --dist loadfile $(ARGS)

# mypy reads the built tree, where losses/ and bridges/ stand inside the package.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed
	$(BIN)/python setup.py --quiet build_py --build-lib build/typed
	cd build/typed && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p megatron_rl

# docs/config.md comes from the config classes' fields.
docs: install
	$(BIN)/python docs/options.py

BASE ?= HEAD

same-gradients: install
	$(BIN)/python -m benchmarks.same_gradients $(BASE)

bench: $(VENV)/.bench-installed
	$(BIN)/python -m benchmarks.policy_update $(ARGS)

bench-moe: install
	$(BIN)/python -m benchmarks.moe_update

bench-variants: install
	$(BIN)/python -m benchmarks.variants fsdp --dp 2
	$(BIN)/python -m benchmarks.variants true_on_policy

bench-hybrid: install
	$(BIN)/python -m benchmarks.variants hybrid_unshared $(ARGS)

bench-scale: install
	$(BIN)/python -m benchmarks.head_memory
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.group_overhead
	$(BIN)/python -m benchmarks.driver_scale
	$(BIN)/python -m benchmarks.driver_routes

bench-gkd: install
	$(BIN)/python -m benchmarks.gkd_memory

bench-sync: install install-sglang
	$(BIN)/python -m benchmarks.weight_sync --python $(SGLANG_PYTHON)
	$(BIN)/python -m benchmarks.expert_shares --python $(SGLANG_PYTHON)

bench-saves: install
	$(BIN)/python -m benchmarks.saves $(ARGS)

bench-async: install install-sglang
	$(BIN)/python -m benchmarks.async_rollouts --python $(SGLANG_PYTHON) $(ARGS)

bench-counts: $(TRITON)/.installed
ifdef ARGS
	$(PRETEND) $(BIN)/python -m benchmarks.counts $(ARGS)
else
	$(PRETEND) $(BIN)/python -m benchmarks.counts qwen3-8b
	$(PRETEND) $(BIN)/python -m benchmarks.counts qwen3-30b-a3b-64gpu
endif

# It needs no network. PYTHON must have the packages, or find them in the folder WHEELS, but need not have this one.
TABLE ?= build/gpu-check.txt
CHECK_PYTHON := $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON))

gpu-check:
	rm -rf build/gpu-check && mkdir -p build/gpu-check
	$(if $(WHEELS),$(CHECK_PYTHON) $(PIP) --no-index --no-deps --no-compile --target build/gpu-check $(WHEELS)/*.whl)
	cp -R benchmarks tests megatron_rl build/gpu-check && cp -R losses bridges build/gpu-check/megatron_rl
	cd build/gpu-check && $(CHECK_PYTHON) -m benchmarks.gpu_check --output $(abspath $(TABLE)) $(if $(CHECKS),--only $(CHECKS)) $(ARGS)

# What a GPU machine with Python 3.12, torch, transformers and peft still lacks.
DOWNLOAD = $(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: --python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64

gpu-check-wheels:
	$(if $(WHEELS),,$(error Name a folder for them: make gpu-check-wheels WHEELS=wheels))
	$(DOWNLOAD) --constraint constraints.txt pydantic einops cloudpickle
	$(DOWNLOAD) --no-deps megatron-core==0.19.2 mbridge==0.15.1 fla-core==0.6.2
