BIN := .venv/bin
PROTO := src/gpusteward/kubelet/proto
CORES := $(shell getconf _NPROCESSORS_ONLN)
PYTEST := $(BIN)/pytest -m "not release"
PARALLEL := --numprocesses=$(CORES) --maxprocesses=8 --dist=worksteal
# The folders of tests/ that need no cluster, and those whose labs can run beside each other.
WITHOUT_LAB := unit scenarios integration
WITH_LAB := e2e fleet cluster
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--no-header --no-annotate

# The tests start Python hundreds of times, and without byte code each start compiles the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup demo bench soak soak-reboots lint format generate picture lock
.PHONY: test test-release test-kernel $(addprefix test-,$(WITHOUT_LAB) $(WITH_LAB))

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 18

setup: .venv/ready ## Build .venv, and nothing else

.venv/ready: pyproject.toml requirements/dev.txt
	@scripts/setup
	@touch $@

demo: setup ## Run GPU pods on a real cluster with simulated GPUs, then remove it
	@$(BIN)/gpusteward demo

bench: setup ## Measure every figure of docs/performance.md. ARGS="--json --only=fleet"
	@$(BIN)/python -m benchmarks $(ARGS)

soak: setup ## Inject faults and outages into a fleet at random. ARGS="--seed=1 --seeds=20"
	@$(BIN)/python -m gpusteward_lab.soak chaos $(ARGS)

soak-reboots: setup ## Reboot nodes and recreate driver pods at random. ARGS="--seed=1 --count=200"
	@$(BIN)/python -m gpusteward_lab.soak reboots $(ARGS)

# A lab keeps about one core busy, so as many run at once as there are cores, the longest first.
# The remaining tests run alone, because they look for what a lab leaves behind on the machine.
test: setup ## Test every feature, end to end included
ifeq ($(ARGS),)
	$(PYTEST) $(addprefix tests/,$(WITHOUT_LAB)) $(PARALLEL)
	$(MAKE) --jobs=$(CORES) --keep-going --output-sync $(addprefix test-,$(WITH_LAB))
	$(PYTEST) $(addprefix --ignore=tests/,$(WITHOUT_LAB) $(WITH_LAB))
else
	$(PYTEST) $(ARGS)
endif

test-unit: ## Run the fast tests, which need no cluster, no download and no root
test-scenarios: ## Run the whole agent on simulated hardware and virtual time
test-integration: ## Run the fuzzers, and the tests that download or start real programs
$(addprefix test-,$(WITHOUT_LAB)): test-%: setup
	$(PYTEST) tests/$* $(PARALLEL) $(ARGS)

test-cluster: ## Run the tests of a real API server
test-fleet: ## Run the tests of the controller and agents on light nodes
test-e2e: ## Run the tests of real kubelets, which need root
$(addprefix test-,$(WITH_LAB)): test-%: setup
	$(PYTEST) tests/$* --durations=10 $(ARGS)

test-release: setup ## Run the slow tests that `make test` leaves out: chaos, soaks, scale, packaging
	$(BIN)/pytest -m release --durations=20 $(ARGS)

test-kernel: setup ## Run the VFIO, SR-IOV and systemd tests on a real kernel, under QEMU
	$(BIN)/python -m tests.kernel.guest $(ARGS)

lint: setup ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

generate: setup ## Rewrite the CRDs, the values schema, the references and the gRPC bindings
	$(BIN)/python -m gpusteward_lab.chart_files charts/gpusteward
	$(BIN)/python -m gpusteward_lab.manual docs/reference
	PATH="$(BIN):$$PATH" python -m grpc_tools.protoc -Isrc \
		--python_out=src --pyi_out=src --grpclib_python_out=src $(PROTO)/*.proto

picture: setup ## Run the demo, and draw the README's picture from it
	$(BIN)/python -m gpusteward_lab.manual.picture docs/demo.svg

lock: setup ## Pin the dependencies of pyproject.toml by version and hash
	$(LOCK) pyproject.toml --extra lab --group dev -o requirements/dev.txt
	$(LOCK) pyproject.toml --constraint requirements/dev.txt -o requirements/runtime.txt
	$(LOCK) --group build --constraint requirements/dev.txt -o requirements/build.txt
