PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
PYTEST := pytest -n auto --dist worksteal

.PHONY: demo test test-slow test-services test-matrix soak lint bench evidence

demo: .venv/has-handrail
	$(BIN)/handrail demo

test: .venv/has-dev-tools
	$(BIN)/$(PYTEST) --ignore tests/services -m 'not slow'

test-slow: .venv/has-dev-tools
	$(BIN)/$(PYTEST) --ignore tests/services -m slow

test-services: .venv/has-dev-tools $(addprefix .services/has-,clis git langgraph-server servers)
	tests/services/offline $(BIN)/$(PYTEST) tests/services
	tests/services/offline $(BIN)/$(PYTEST) --on-servers -m conformance

test-matrix: .venv/has-dev-tools .services/has-servers
	CONDA=$(CONDA) tests/versions oldest
	CONDA=$(CONDA) tests/versions newest
	tests/services/offline $(BIN)/$(PYTEST) --on-servers --every-pair -m conformance

soak: .venv/has-dev-tools
	$(BIN)/python -m tests.soak

lint: .venv/has-dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench-tools $(addprefix .services/has-,peers litellm clis servers)
	tests/services/offline $(BIN)/python -m benchmarks $(if $(ONLY),--only $(ONLY))

# It needs a model: make evidence ARGS="--url URL --model NAME"
evidence: .venv/has-dev-tools
	$(BIN)/python -m benchmarks.evidence $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-handrail: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-dev-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/has-handrail

.venv/has-bench-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@ .venv/has-handrail

.services/has-peers: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .services/peers
	.services/peers/bin/pip install --quiet --requirement $<
	touch $@

.services/has-litellm: Makefile
	$(PYTHON) -m venv .services/litellm
	.services/litellm/bin/pip install --quiet 'litellm[proxy]==1.108.22'
	touch $@

.services/has-clis: Makefile
	npm install --prefix .services --silent --ignore-scripts --no-audit --no-fund --no-package-lock \
		@openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358 @google/gemini-cli@0.72.0 \
		opencode-ai@1.19.5
	touch $@

.services/has-servers: Makefile
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.services/servers --override-channels \
		--channel conda-forge postgresql temporalio-cli
	touch $@

.services/has-git: Makefile
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.services/git --override-channels \
		--channel conda-forge 'git>=2.55'
	touch $@

# LangGraph's server pins much, so it has an environment of its own.
.services/has-langgraph-server: pyproject.toml
	$(PYTHON) -m venv .services/server
	.services/server/bin/pip install --quiet --no-compile --editable . 'langgraph-cli[inmem]' 'langgraph-api>=0.16'
	touch $@
