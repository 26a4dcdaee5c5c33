# Each target makes the virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python -m

COMPILERS ?= .venv-compilers
PLATFORMS ?= H100
MODELS ?= .venv-models

.PHONY: demo test test-examples test-jax lint docs bench accelerators finetune lora models
.PHONY: test-on-one test-on-eight test-usual-codegen test-jax-on-one test-jax-on-eight test-jax-rounding

demo: $(VENV)/.has-examples
	$(RUN) examples.demo $(ARGS)

# Neighbouring tests share compiled programs, so each worker takes a run of them. Idle BLAS threads
# would spin on the other worker's core, and the compiler's allocations fault less in huge pages.
PYTEST := OPENBLAS_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(RUN) pytest -q
QUICKLY := QUICK_CODEGEN=1 $(PYTEST) -m "not usual_codegen"
ON_TWO_CORES := -n 2 --dist worksteal
ON_EIGHT := JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 $(QUICKLY) tests/integration/test_devices*.py

OF_EXAMPLES := $(addprefix tests/integration/test_,examples.py finetune.py conversations.py benchmark_on_a_device.py)

# JAX fixes its devices and its code generator at start-up, so each kind has a process of its own.
# They share their machine code, and keep it for the next run.
test test-jax: export JAX_COMPILATION_CACHE_DIR := $(abspath $(VENV))/compiled
test test-jax: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0
test: $(VENV)/.has-test
	$(MAKE) -j test-on-one test-on-eight test-usual-codegen

test-on-one: $(VENV)/.has-test
	$(QUICKLY) $(ON_TWO_CORES) --ignore-glob "*/test_devices*.py" $(OF_EXAMPLES:%=--ignore %)

test-on-eight: $(VENV)/.has-test
	$(ON_EIGHT)

test-usual-codegen: $(VENV)/.has-test
	$(PYTEST) -m usual_codegen $$(grep -rl --include "test_*.py" usual_codegen tests)

test-examples: $(VENV)/.has-test
	$(QUICKLY) $(ON_TWO_CORES) $(OF_EXAMPLES)

# The part that another version of jax could break: tracing, sharding, lowering, wiring, rounding and
# saving. The rounding runs with the machine code that users get.
test-jax: $(VENV)/.has-test
	$(MAKE) -j test-jax-on-one test-jax-on-eight test-jax-rounding

test-jax-on-eight: $(VENV)/.has-test
	$(ON_EIGHT) -k "not int8"

test-jax-rounding: $(VENV)/.has-test
	$(PYTEST) tests/precision/test_master.py tests/clipping/test_clipping.py

test-jax-on-one: $(VENV)/.has-test
	$(QUICKLY) $(ON_TWO_CORES) optax_mp tests/test_contract.py tests/test_released_interface.py \
		tests/train_step tests/autocast tests/fusion tests/slicing tests/formats tests/numerics \
		tests/state/test_other_libraries.py tests/precision/test_platforms.py \
		tests/precision/test_accumulation.py tests/integration/test_checkpoints.py \
		tests/integration/test_frameworks.py tests/reports/test_rounding.py \
		tests/state/test_wiring.py tests/state/test_carry_over.py tests/precision/test_plain_chain.py \
		tests/precision/test_accumulator.py tests/optimizers/test_muon*.py tests/optimizers/test_compression.py \
		tests/integration/test_compositions.py tests/integration/test_optax_wrappers.py

lint: $(VENV)/.has-lint
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(VENV)/bin/lint-imports

# Writes out/site, and fails on a broken link. `make docs ARGS=serve` shows it in a browser.
docs: $(VENV)/.has-docs
	PATH="$(abspath $(VENV))/bin:$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs $(or $(ARGS),build) --strict

bench: $(VENV)/.has-bench
	$(RUN) benchmarks.step gpt
	$(RUN) benchmarks.step many
	$(RUN) benchmarks.step few
	$(RUN) benchmarks.step modes
	$(RUN) benchmarks.step scaling
	$(RUN) benchmarks.muon
	$(RUN) benchmarks.train_step
	$(RUN) benchmarks.tracing
	$(RUN) benchmarks.parity
	$(RUN) benchmarks.soak

# The compilers are pinned, and take 2 GB, so they get an environment of their own.
# `make accelerators PLATFORMS="H100 TPU"` installs and runs the TPU's too.
accelerators: $(PLATFORMS:%=$(COMPILERS)/.compiles-%)
	$(COMPILERS)/bin/python -m benchmarks.accelerators --platforms $(PLATFORMS) $(ARGS)

PINS := benchmarks/accelerators/requirements

$(COMPILERS)/.compiles-%: $(PINS)/%.txt $(PINS)/common.txt | $(COMPILERS)/bin/python
	$(COMPILERS)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@

$(COMPILERS)/bin/python:
	python=$$(.ci/python 3.13 $(COMPILERS)-python) && "$$python" -m venv $(COMPILERS)

# Other people's models and trainers, in environments of their own. It downloads pretrained ones.
models: $(MODELS)/.has-models $(MODELS)-pytorch/.pinned $(MODELS)-trainers/.pinned
	$(MODELS)/bin/python -m benchmarks.outside $(ARGS)
	$(MODELS)-pytorch/bin/python -m benchmarks.pytorch
	$(MODELS)-pytorch/bin/python -m benchmarks.pytorch.families
	$(MODELS)-pytorch/bin/python -m benchmarks.recipes docs/recipes.md
	JAX_NUM_CPU_DEVICES=4 $(MODELS)-trainers/bin/python -m benchmarks.recipes docs/trainers.md

$(MODELS)-%/.pinned: benchmarks/%/requirements.txt
	python=$$(.ci/python 3.11 $(@D)-python) && "$$python" -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[examples]" --requirement $<
	touch $@

$(MODELS)/.has-models: $(wildcard benchmarks/outside/*.txt)
	python=$$(.ci/python 3.13 $(MODELS)-python) && "$$python" -m venv $(MODELS)
	$(MODELS)/bin/python -m pip install --quiet --editable ".[finetune]" \
		--requirement benchmarks/outside/requirements.txt
	$(MODELS)/bin/python -m pip install --quiet --no-deps \
		--requirement benchmarks/outside/requirements-alone.txt
	touch $@

finetune: $(VENV)/.has-finetune
	$(RUN) examples.finetune $(ARGS)

lora: $(VENV)/.has-finetune
	$(RUN) examples.finetune --rank 16 $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(RUN) pip install --quiet $(PIP_ARGS) --editable ".[$*]"
	touch $@
