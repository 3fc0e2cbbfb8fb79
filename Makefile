PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/has-handrail
	$(BIN)/handrail demo

test: .venv/has-dev-tools
	$(BIN)/pytest -n auto

lint: .venv/has-dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-handrail
	$(BIN)/python benchmarks/growth.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-handrail: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-dev-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/has-handrail
