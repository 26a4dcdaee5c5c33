# Each target makes the virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python -m

.PHONY: demo test lint bench finetune

demo: $(VENV)/.has-examples
	$(RUN) examples.demo $(ARGS)

# JAX fixes the number of devices at start-up, so the tests on eight get processes of their own.
test: $(VENV)/.has-test
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 $(RUN) pytest -q -n 2 tests/integration/test_devices.py
	$(RUN) pytest -q -n 2 --ignore tests/integration/test_devices.py

lint: $(VENV)/.has-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.has-bench
	$(RUN) benchmarks.step gpt
	$(RUN) benchmarks.step many
	$(RUN) benchmarks.step few
	$(RUN) benchmarks.step modes
	$(RUN) benchmarks.step scaling
	$(RUN) benchmarks.muon
	$(RUN) benchmarks.train_step
	$(RUN) benchmarks.parity
	$(RUN) benchmarks.soak

finetune: $(VENV)/.has-finetune
	$(RUN) examples.finetune $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(RUN) pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch $@
