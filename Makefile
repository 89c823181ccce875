PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin

.PHONY: help setup train test test-slow test-gpu lint format bench soak

help: ## List the commands
	@grep -E '^[a-z-]+:.*## ' Makefile | awk -F ':.*## ' '{printf "  make %-10s %s\n", $$1, $$2}'

setup: .venv/installed ## Create .venv and install everything

.venv/installed: requirements.txt requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@ .venv/runnable

# Training needs none of the tools and extras.
.venv/runnable: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

train: .venv/runnable ## Train; pass options as ARGS="experiment=vae trainer.gpus=2"
	$(BIN)/python train.py $(ARGS)

test: setup ## Run the quick tests
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup -m "not slow and not gpu" $(ARGS)

test-slow: setup ## Run the slow tests
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup -m slow $(ARGS)

test-gpu: setup ## Run the GPU tests, on simulated GPUs if there are no real ones
	PYTHONPATH=tests $(BIN)/python -m simulated_gpu --unless-real -m pytest -n $(WORKERS) --dist loadgroup -m gpu tests/gpu $(ARGS)

lint: setup ## Check style, the layers, and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/python tools/check_names.py
	$(BIN)/mypy

format: setup ## Fix what ruff can
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: setup ## Measure speed against the baselines; pass ARGS="--mnist DIR"
	$(BIN)/python benchmarks/bench.py $(ARGS)

soak: setup ## Kill and resume a run 30 times
	$(BIN)/python benchmarks/soak.py $(ARGS)
