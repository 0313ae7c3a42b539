PYTHON ?= python3
BIN := .conda/bin

.PHONY: env test lint

env: .conda/.ready

.conda/.ready: environment.yml pyproject.toml
	$(PYTHON) tools/create_env.py environment.yml .conda
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[tools]"
	touch $@

test: env
	$(BIN)/python -m pytest

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
