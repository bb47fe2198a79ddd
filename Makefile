PYTHON ?= python3
# The newest jax needs Python 3.12. Only `make test-all` looks for one.
NEWER_PYTHON ?= $(firstword $(foreach python,python3 python3.14 python3.13 python3.12 $(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin/python),\
	$(shell $(python) -c 'import sys; sys.version_info >= (3, 12) and print(sys.executable)' 2>/dev/null)) python3.12)
BIN := .venv/bin
# Where there is an NVIDIA GPU, this is the extra with jax's CUDA build. CUDA 13 needs driver 580 and compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '/^[0-9]/ { found = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) older = 12 } END { if (found) print "cuda" older }')
# A GPU belongs to one process at a time.
WORKERS ?= $(if $(CUDA),0,2)
comma := ,

.PHONY: demo test test-costly test-thorough test-all test-gpu-compile test-mosaic test-beside-transformers lint

demo: .venv/installed-demo
	@$(BIN)/python -m serving.cli.demo

# On a CPU, compiling is most of the tests' time.
test: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) --dist loadfile $(if $(CUDA),,--unoptimised) -m "not slow and not costly"

# These would take `make test` past five minutes on two cores. CI always runs them.
test-costly: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) --dist loadfile $(if $(CUDA),,--unoptimised) -m "costly and not slow"

# The dearest tests that CI runs. They compile as a user does, which exact mode's promise depends on.
test-thorough: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) --dist loadfile -m thorough

test-all: test test-costly test-gpu-compile test-mosaic test-beside-transformers .venv/installed-slow
	$(BIN)/pytest -m slow

# XLA's GPU compiler, on the oldest and the newest jax. Its plugin complains at every start, so it stays out of .venv.
test-gpu-compile: .venv-jax-0.10.2/installed .venv-jax-0.12.1/installed
	JAX_PLATFORMS=cpu .venv-jax-0.10.2/bin/pytest -s -m slow tests/pallas_kernels/test_gpu_compile.py
	JAX_PLATFORMS=cpu .venv-jax-0.12.1/bin/pytest -s -m slow tests/pallas_kernels/test_gpu_compile.py \
		tests/pallas_kernels/test_gpu_candidates.py tests/pallas_kernels/test_gpu_model.py

# Only the newest jax can interpret the Mosaic kernels.
test-mosaic: .venv-jax-0.12.1/installed
	JAX_PLATFORMS=cpu .venv-jax-0.12.1/bin/pytest -m slow -k 'mosaic-interpret$(if $(ONLY), and ($(ONLY)))' \
		tests/pallas_kernels/test_attention.py tests/pallas_kernels/test_delta_rule.py tests/pallas_kernels/test_products.py

# transformers holds tokenizers below version 1, which has another API than the one in .venv.
test-beside-transformers: .venv-transformers/installed
	.venv-transformers/bin/pytest --unoptimised tests/prompts tests/families

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check
	$(BIN)/lint-imports

.venv/installed-demo: EXTRAS := $(CUDA)
.venv/installed-dev: EXTRAS := dev$(if $(CUDA),$(comma)cuda)
.venv/installed-lint: EXTRAS := dev,ray$(if $(CUDA),$(comma)cuda)
.venv/installed-slow: EXTRAS := dev,slow,ray$(if $(CUDA),$(comma)cuda)
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@touch $@

.venv-jax-0.12.1/installed: override PYTHON = $(NEWER_PYTHON)
.venv-jax-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[gpu-compile]' pytest jax==$* jax-cuda13-plugin==$*
	@touch $@

.venv-transformers/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[dev]' transformers
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "omnijax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install pip; }
