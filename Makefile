PYTHON ?= python3
VENV ?= .venv
LIBRARIES_VENV ?= $(VENV)-libraries
BIN := $(VENV)/bin
PYTEST := -m pytest --numprocesses 2
ON_SIMULATED_CUDA := -m "not hub" tests/gpu tests/contracts tests/serving
WHEN_QUEUED := as_stock audit drawn_loops fail_open verdicts deepspeed_remedies

.PHONY: demo test test-slow test-queued test-deepspeed-ops test-simulated-cuda test-libraries lint bench gpu test-oldest test-newest test-installs

demo: $(VENV)/.demo
	$(BIN)/python examples/flan_t5.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "not hub and not slow" --ignore tests/distributed

# What downloads a model, the examples, and what runs two ranks.
test-slow: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "hub or slow"
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/distributed

test-queued: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --queued $(WHEN_QUEUED:%=tests/distributed/test_%.py)

# It needs g++. DeepSpeed looks for ninja on the PATH.
test-deepspeed-ops: $(VENV)/.dev
	PATH=$(abspath $(BIN)):$$PATH OMP_NUM_THREADS=1 $(BIN)/python -m pytest --compiles -m compiles tests/distributed

# It needs a C++ compiler, and says so if there is none.
test-simulated-cuda: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.simulated_cuda --numprocesses 2 $(ON_SIMULATED_CUDA)

# A tiny healthy run of each of several libraries, beside stock. No other target collects these
# tests, and their packages go in an environment of their own. They download no model or data.
test-libraries: $(LIBRARIES_VENV)/.libraries
	OMP_NUM_THREADS=1 $(LIBRARIES_VENV)/bin/python -m pytest tests/libraries

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python benchmarks

# With the packages that PYTHON already has, so that it needs no network. It writes gpu-results.md.
gpu:
	$(PYTHON) -m tests.gpu

# Each `>=` in pyproject.toml becomes `==`. That brings NumPy 1, which a later pyarrow refuses, and
# would bring TRL 1.15, whose trainers call a Triton kernel even on a CPU. The oldest
# Lightning's CLI imports a name that jsonargparse 5 has dropped.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	sed -n '/^\[project\]/,$$p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' \
		> $(VENV)-oldest/floors.txt
	printf 'pyarrow<25\ntrl<1.15\njsonargparse<5\n' >> $(VENV)-oldest/floors.txt
	$(VENV)-oldest/bin/pip install --quiet --upgrade pip
	$(VENV)-oldest/bin/pip install --quiet --constraint $(VENV)-oldest/floors.txt --editable '.[dev]'
	OMP_NUM_THREADS=1 $(VENV)-oldest/bin/python $(PYTEST)

# With no pins at all. `protect(model, optimizer)` patches torch, so this is the early warning.
test-newest:
	$(PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	OMP_NUM_THREADS=1 $(VENV)-newest/bin/python $(PYTEST) -m "not hub and not slow" --ignore tests/distributed

test-installs:
	PYTHON=$(PYTHON) tests/installs.sh

# The stamp's name is the extra to install.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# timm needs torchvision, which must come with the torch that it was built for.
$(LIBRARIES_VENV)/.libraries: pyproject.toml constraints.txt tests/libraries/requirements.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt --editable '.[lightning,transformers]' \
		--requirement tests/libraries/requirements.txt
	touch $@
