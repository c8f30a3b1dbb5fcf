PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint gpu-check

demo: .venv/.runtime
	$(BIN)/verifier demo

test: .venv/.development
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so it needs no network: it runs the checkout on .venv, or else on the machine's Python.
gpu-check: RUN = PYTHONPATH=$(CURDIR):$(CURDIR)/kernels:$(CURDIR)/build/path:$$PYTHONPATH \
	HF_HUB_OFFLINE=1 $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	mkdir -p build/path && ln -sfn ../../profiles build/path/verifier_profiles
	$(RUN) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'gpu-check needs a CUDA device')"
	$(RUN) -m pytest -m gpu tests/kernels tests/engine
	$(RUN) -m verifier bench --shape qwen3-8b
	$(RUN) -m verifier bench --shape qwen3.8-27b-fp8 --largest
	$(RUN) -m verifier bench --shape qwen3.8-27b-fp8 --workload chat --no-transformers --weight-memory 13GB

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) -e .
	touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv with the test tools; the first time takes a few minutes."
	$(INSTALL) -e '.[dev,mcp,ray]'
	touch $@ .venv/.runtime
