PYTHON ?= python3
# `make env CUDA=1`, and likewise the other targets, use a second environment with CUDA builds.
PREFIX := .conda$(if $(CUDA),-cuda)
BIN := $(PREFIX)/bin
# Containers often set this, and then every start compiles the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: env demo test test-newest test-versions lint

env: $(PREFIX)/.ready

$(PREFIX)/.ready: environment.yml pyproject.toml tools/create_env.py
	$(PYTHON) tools/create_env.py environment.yml $(PREFIX) $(if $(CUDA),--cuda)
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[tools,export]"
	touch $@

demo: env
	$(BIN)/token-adapter demo

# The models are tiny, so two processes of one thread beat one process of two.
# A few tests take most of the time, so a process that is done takes over from the other.
test: env
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# The tests that meet other libraries, with those at the newest that pip gets, and at their floors.
test-newest: env
	$(BIN)/python tools/try_versions.py --python $(PYTHON) newest

test-versions: test-newest
	$(BIN)/python tools/try_versions.py --python $(PYTHON) floors newest-torch

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
