BIN := .venv/bin
PROTO := src/gpusteward/kubelet/proto
# The agent's tests spend a third of their time waiting, so there are more workers than cores.
PARALLEL := --numprocesses=$(shell expr $$(getconf _NPROCESSORS_ONLN) \* 2) --maxprocesses=8 \
	--dist=worksteal
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--no-header --no-annotate

.PHONY: help setup demo bench soak soak-reboots test test-unit test-release test-kernel lint format generate picture lock

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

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

# Unit tests share the cores. Those with a lab have the machine to themselves.
test: setup ## Test every feature, end to end included
ifeq ($(ARGS),)
	$(BIN)/pytest -m "not release" tests/unit tests/scenarios $(PARALLEL)
	$(BIN)/pytest -m "not release" --ignore=tests/unit --ignore=tests/scenarios --durations=20
else
	$(BIN)/pytest -m "not release" $(ARGS)
endif

test-release: setup ## Run the slow tests that `make test` leaves out: chaos, soaks, scale, packaging
	$(BIN)/pytest -m release --durations=20 $(ARGS)

test-unit: setup ## Run the tests that need no cluster
	$(BIN)/pytest -m "not release" tests/unit $(PARALLEL) $(ARGS)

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
