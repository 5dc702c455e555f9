# Every target installs what it needs into .venv and .servers. None needs root.
PYTHON ?= python3
ARGS ?=

# The path is not exported to the set-up scripts, which must see the machine's own Python and servers.
# They compile no bytecode, since little of the SDKs is ever imported, so Python must keep what it compiles.
RUN = export PATH="$$PWD/.venv/bin:$$PWD/.servers/bin:$$PATH"; unset PYTHONDONTWRITEBYTECODE; exec

OLDEST_NATS_TESTS = $(addprefix tests/integration/test_,log.py retention.py formats.py upgrade.py) \
	tests/servers/test_damage.py tests/e2e/test_backup.py

.DEFAULT_GOAL := help
.PHONY: help demo test chaos failover oldest-nats e2e e2e-servers e2e-operator e2e-kubernetes e2e-openstack
.PHONY: bench lint schemas setup clean
.PHONY: environment dev-environment servers test-servers browser compose asyncapi helm kubernetes-servers openstack-servers
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile

demo: environment servers ## Run a busy simulated fleet on private servers (options in ARGS="...")
	@$(RUN) .venv/bin/dunnage demo $(ARGS)

test: dev-environment test-servers ## Run the tests (pytest's options in ARGS="...")
	@$(RUN) pytest -n 2 $(ARGS)

chaos: dev-environment servers ## Check the promises under 1,000 faults, and then on three NATS nodes (ARGS="--help" lists the options)
	@$(RUN) python -m tests.chaos $(ARGS)
	@$(if $(ARGS),true,$(RUN) python -m tests.chaos --on three-nats)

failover: dev-environment servers ## Kill and cut off the leader of three NATS nodes, and lose a Redis primary under Sentinel and in a cluster
	@$(RUN) python -m tests.chaos --on three-nats --faults 3
	@$(RUN) python -m tests.chaos --on sentinel --faults 1
	@$(RUN) python -m tests.chaos --on redis-cluster --faults 1

e2e: dev-environment servers ## Test the commands and the workers as processes, with one fault of each kind, and OCI's pools
	@$(RUN) pytest -n 2 -o testpaths="tests/chaos tests/e2e tests/oci" $(ARGS)

e2e-servers: dev-environment servers ## Test TLS, permissions, hanging and clustered servers, and several fleets
	@$(RUN) pytest -n 2 -o testpaths=tests/servers $(ARGS)

oldest-nats: dev-environment test-servers ## Test the log and its recovery on NATS 2.9, the oldest that is supported
	@infra/setup/servers.sh --oldest-nats
	@$(RUN) env PATH="$$PWD/.servers/oldest-nats/usr/sbin:$$PATH" pytest -n 2 $(OLDEST_NATS_TESTS) $(ARGS)

e2e-operator: dev-environment test-servers browser compose asyncapi ## Test what an operator touches: install, manual, dashboard and deployment (needs micromamba and npm)
	@$(RUN) pytest -n 2 -o testpaths=tests/operator $(ARGS)

e2e-kubernetes: dev-environment servers kubernetes-servers helm browser ## Test against a real Kubernetes control plane (needs micromamba)
	@$(RUN) pytest -n 2 -o testpaths=tests/kubernetes $(ARGS)

e2e-openstack: dev-environment servers kubernetes-servers openstack-servers ## Test against a real Keystone, Placement and Nova (needs micromamba)
	@$(RUN) pytest -o testpaths=tests/openstack -o timeout=600 $(ARGS)

bench: servers kubernetes-servers openstack-servers ## Measure against kube-scheduler, Nova and other limits (ARGS="--help" lists the parts)
	@$(RUN) pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[bench]"
	@$(RUN) python -m benchmarks $(ARGS)

lint: dev-environment ## Check style, types, import layers and the generated schemas
	@$(RUN) ruff check .
	@$(RUN) ruff format --check .
	@$(RUN) mypy
	@$(RUN) lint-imports
	@$(RUN) python -m dunnage_schemas.generate --check

schemas: environment ## Regenerate the JSON Schema and AsyncAPI files
	@$(RUN) python -m dunnage_schemas.generate

setup: dev-environment test-servers ## Install what the demo and `make test` need, and run nothing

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

browser:
	@infra/setup/browser.sh

compose:
	@infra/setup/conda.sh compose docker-compose=5.5.1

asyncapi:
	@infra/setup/asyncapi.sh

helm:
	@infra/setup/conda.sh helm kubernetes-helm=4.2.0

kubernetes-servers:
	@infra/setup/conda.sh kubernetes etcd=3.4.16 kubernetes-server=1.34.3 kubernetes-client=1.34.3

openstack-servers: dev-environment
	@infra/setup/openstack.sh
