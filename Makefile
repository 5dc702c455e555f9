# Every target installs what it needs into .venv and .servers. None needs root.
PYTHON ?= python3
ARGS ?=

# Not exported to the set-up scripts, which must see the machine's own Python and servers.
RUN = export PATH="$$PWD/.venv/bin:$$PWD/.servers/bin:$$PATH"; exec

.DEFAULT_GOAL := help
.PHONY: help demo test lint schemas setup clean environment dev-environment servers test-servers
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-8s %s\n", $$1, $$2 }' Makefile

demo: environment servers ## Run a busy simulated fleet on private servers (options in ARGS="...")
	@$(RUN) .venv/bin/dunnage demo $(ARGS)

test: dev-environment test-servers ## Run the tests (pytest's options in ARGS="...")
	@$(RUN) pytest -n 2 $(ARGS)

lint: dev-environment ## Check style, types, import layers and the generated schemas
	@$(RUN) ruff check .
	@$(RUN) ruff format --check .
	@$(RUN) mypy
	@$(RUN) lint-imports
	@$(RUN) python -m dunnage_schemas.generate --check

schemas: environment ## Regenerate the JSON Schema and AsyncAPI files
	@$(RUN) python -m dunnage_schemas.generate

setup: dev-environment test-servers ## Install everything and run nothing

clean: ## Remove what was installed, and the caches; dunnage-data stays
	rm -rf .venv .servers dist .hypothesis .*_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +

environment:
	@infra/setup/environment.sh "$(PYTHON)" .

dev-environment:
	@infra/setup/environment.sh "$(PYTHON)" ".[dev]"

servers:
	@infra/setup/servers.sh

test-servers:
	@infra/setup/servers.sh --tests
