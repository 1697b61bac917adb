# Each target makes the environment that it needs. `make VENV=/path/to/yours ...` uses an existing one, and its torch.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.dali_torch
	$(RUN) -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc_per_node=2 examples/demo.py

test: $(VENV)/.dali_torch-dev
	$(RUN) -m pytest $(TESTS)

lint: $(VENV)/.dali_torch-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

bench: $(VENV)/.dali_torch-dev
	$(RUN) -m benchmarks $(JOBS)

# It installs nothing, so that it runs without a network: in the environment if there is one, else with $(PYTHON).
gpu-check:
	$(or $(wildcard $(RUN)),$(PYTHON)) -m benchmarks.gpu $(ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dali_torch: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/.dali_torch-dev: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[dev]"
	touch $@
