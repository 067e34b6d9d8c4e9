PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv/lowest

.PHONY: demo test test-lowest lint

demo: .venv/demo.stamp
	$(BIN)/scoresteer demo

test: .venv/dev.stamp
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

# The tests, with each dependency at its lower bound in pyproject.toml, in an environment of its own.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	grep -oE '"[a-z0-9._-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/bounds.txt --editable '.[dev]'
	$(LOWEST)/bin/pytest -n auto --maxprocesses 4 --dist loadgroup

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
