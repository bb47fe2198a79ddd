PYTHON ?= python3
BIN := .venv/bin
# The CUDA build of jax, where there is an NVIDIA driver.
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)
# A GPU belongs to one process at a time.
WORKERS ?= $(if $(CUDA),0,2)
comma := ,

.PHONY: demo test test-all lint

demo: .venv/installed-demo
	@$(BIN)/python -m serving.demo

test: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) --dist loadfile

test-all: test .venv/installed-slow
	$(BIN)/pytest -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check
	$(BIN)/lint-imports

.venv/installed-demo: EXTRAS := $(CUDA)
.venv/installed-dev: EXTRAS := dev$(if $(CUDA),$(comma)cuda)
.venv/installed-slow: EXTRAS := dev,slow,ray$(if $(CUDA),$(comma)cuda)
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "omnijax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install pip; }
