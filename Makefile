# make build      the libraries, the command and the Python package, in .venv/
# make demo       trains a model on two ranks
# make test       the tests that need no GPU, but for the long ones below
# make test-gpu   the tests that need one; `make test-clients` runs other people's programs on the drop-in
# make test-install   each way to install, with the oldest and newest torch
# make test-examples   the manual's commands and the training examples
# make test-race  every Go test under the race detector, which `make test` uses for most
# make test-scale 256 ranks starting; `make fuzz` fuzzes the wire parsers
# make test-arm64 cross-compiles, and runs the reduction and link tests under qemu
# make test-rdma  the links, the collectives and 200 faults over Soft-RoCE, in a qemu guest
# make chaos      1,000 seeded faults, or with chaos-gpu 50 on a GPU; `make test-soak` makes ten million calls
# make bench      every benchmark, which takes long; docs/internals/performance.md lists its parts
# make lint       the linters; `make format` fixes what it can
# make install    the libraries, headers and command, under PREFIX
# make wheel      a wheel, in dist/
#
# PYTHON=path uses that interpreter and its torch in place of .venv/.

.DEFAULT_GOAL := build

VENV_PYTHON := .venv/bin/python
PYTHON ?= $(VENV_PYTHON)
PYTEST_ARGS ?=
GOLANGCI_LINT ?= $(or $(shell command -v golangci-lint),$(HOME)/.cache/goccl/lint/bin/golangci-lint)

# Everything here runs the checkout's package, so an interpreter that cannot be installed into works too.
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

# go-nvml calls functions that its own header deprecates.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

# $(call need,PROGRAM,ADVICE) is a recipe line.
need = @command -v $(firstword $1) >/dev/null || { echo "goccl needs $(firstword $1): $2" >&2; exit 1; }

include mk/*.mk

.PHONY: build tools environment extension demo test test-go test-race test-python test-examples test-install test-arm64 test-scale fuzz test-gpu test-clients lint format warnings clean

tools:
	$(call need,$(CXX),install g++)
	$(call need,$(CC),install gcc)
	$(if $(wildcard build/lib/libgoccl-core.so),,$(call need,$(GO),install Go from go.dev/dl))

ifeq ($(PYTHON),$(VENV_PYTHON))

environment: .venv/.ready

.venv/.ready: pyproject.toml | tools
	$(call need,python3,install Python 3.10 or later)
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 10) and "goccl needs Python 3.10 or later")'
	@$(PYTHON) -m pip --version >/dev/null 2>&1 || python3 -m venv .venv >/dev/null 2>&1 || \
		{ echo "goccl needs Python's venv module: install python3-venv" >&2; exit 1; }
	@echo "installing torch and the development tools in .venv/"
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[torch,dev]'
	@touch $@

build: extension

else

environment: tools
	$(call need,$(PYTHON),there is no such interpreter)
	@$(PYTHON) -c 'import importlib.util as u, sys; sys.exit(None if u.find_spec("torch") else \
		"goccl needs torch in $(PYTHON)")'

# The first attempt to install needs no network.
build: extension
	@install="$(PYTHON) -m pip install --quiet --no-deps --editable ."; \
	$$install --no-build-isolation >/dev/null 2>&1 || $$install --retries 0 || \
		echo "goccl is built, but not installed in $(PYTHON). To use it: export PYTHONPATH=$(CURDIR)/python"

endif

extension: tools environment native
	@$(PYTHON) -m goccl._extension

demo: extension
	@OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo $(PYTHON) -m torch.distributed.run --nproc-per-node 2 \
		--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 examples/ddp_digits.py

test: test-go test-python

# NVIDIA's own headers, of the release whose names the drop-in exports.
NCCL_HEADERS := $(HOME)/.cache/goccl/nccl-2.32.3/nvidia/nccl/include

$(HOME)/.cache/goccl/nccl-%/nvidia/nccl/include/nccl.h: | environment
	$(PYTHON) -m pip install --quiet --no-deps --disable-pip-version-check --target $(abspath $(@D)/../../..) nvidia-nccl-cu13==$*
	rm -r $(@D)/../lib

# The race detector makes a test that moves much data, or starts many processes, up to ten times slower. So test-go runs these
# packages and these tests without it, and all others with it. test-race runs everything with it.
plain_packages := tests/network core/inspect cmd/goccl tests tests/capi tests/footprint core/internal/plan core/internal/reduce
bulk_tests := Test(ConformanceWith|EveryAlgorithm|EveryCollective|AcrossHosts|ReducingServersMatch|LongCalls|CallsOutliveEvery|RandomCollectives|TheFixedOrder|TwentyFourRanks|HostsOfSeveralGPUs|Chains|NamingARing|CUDACollectivesBetweenHosts)
raced_packages = $(filter-out $(addprefix goccl/,$(plain_packages)),$(shell $(GO) list ./...))
bulk_packages = $(filter $(raced_packages),$(patsubst %/,goccl/%,$(dir $(shell grep -rlE '^func $(bulk_tests)' capi core internal tests transport))))

# GORACE keeps the detector from sleeping for a second as each process exits, and from mapping its shadow of every large buffer anew.
go_test = GORACE='atexit_sleep_ms=0 clear_shadow_mmap_threshold=67108864' \
	GOCCL_TEST_NCCL_HEADERS=$(NCCL_HEADERS) GOCCL_TEST_NCCL_DEVICE_HEADERS=$(NCCL_DEVICE_HEADERS) \
	GOCCL_TEST_PYTHON=$$($(PYTHON) -c 'import sys; print(sys.executable)') $(GO) test

test-go test-race: extension $(NCCL_HEADERS)/nccl.h $(NCCL_DEVICE_HEADERS)/nccl.h

# Most of the network's tests wait for a timeout, so more of them can run at once than there are cores.
test-go:
	$(go_test) -parallel 4 $(addprefix ./,$(plain_packages))
	$(go_test) -run '^$(bulk_tests)' $(sort $(bulk_packages))
	$(go_test) -race -skip '^$(bulk_tests)' $(raced_packages)

test-race:
	$(go_test) -race -timeout 0 ./...

# Most of these tests wait for processes to start, or for a timeout.
pytest_workers = $(shell $(PYTHON) -c 'import xdist; print("--numprocesses=2 --dist=loadfile")' 2>/dev/null)

pytest_on_cpus = $(PYTHON) -m pytest -m 'not gpu and not clients and not install' $(pytest_workers) $(PYTEST_ARGS)
example_tests := tests/manual tests/training

test-python: extension
	$(pytest_on_cpus) $(addprefix --ignore=,$(example_tests))

test-examples: extension
	$(pytest_on_cpus) $(example_tests)

test-scale: tools
	$(GO) test -count=1 -v -run ManyRanks ./tests/network -ranks 256

ARM64 = CGO_ENABLED=1 GOARCH=arm64 CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ QEMU_LD_PREFIX=/usr/aarch64-linux-gnu $(GO)

# qemu has no robust mutexes, which the skipped test needs.
test-arm64:
	$(call need,aarch64-linux-gnu-g++,install g++-aarch64-linux-gnu)
	$(call need,qemu-aarch64,install qemu-user)
	$(ARM64) build ./...
	$(ARM64) test -skip KilledPeerIsDead -timeout 30m -exec qemu-aarch64 ./core/internal/reduce ./transport/shm ./transport/tcp

FUZZ_TIME ?= 30s

# By default, Go may spend a minute on shrinking each new input, which is the whole run.
fuzz: tools
	@grep -ro --include='*_test.go' '^func Fuzz[A-Za-z]*' capi cmd core internal transport | while IFS=': ' read -r file _ name; do \
		$(GO) test -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZ_TIME) -fuzzminimizetime 10x "./$$(dirname "$$file")" || exit 1; done

test-install: extension
	$(PYTHON) -m pytest tests/install $(PYTEST_ARGS)

test-gpu: tools environment native
	@$(PYTHON) tests/torch/run_gpu.py '$(MAKE)' $(PYTEST_ARGS)

test-clients: extension
	$(PYTHON) -m pytest -m clients $(PYTEST_ARGS)

# Symbolic links are left out, because formatting one would replace it with a file.
C_SOURCES = $(shell find $(shell git ls-files '*.c' '*.h' '*.cpp' '*.cu' '*.cuh') -type f)
CLANG_FORMAT = $(dir $(shell command -v $(PYTHON)))clang-format

lint: environment
	$(call need,$(GOLANGCI_LINT),install version 2 of golangci-lint)
	$(GOLANGCI_LINT) run
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	@$(CLANG_FORMAT) --dry-run --Werror $(C_SOURCES)

format: environment
	$(GOLANGCI_LINT) fmt
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format
	@$(CLANG_FORMAT) -i $(C_SOURCES)

# Compiler warnings as errors. Users' builds do without, since their compiler may know warnings that ours does not. The
# limit on stack frames is for the C functions that package shortcall runs.
warnings: environment
	CGO_CFLAGS='-O2 -Wall -Wextra -Wno-unused-parameter -Wno-deprecated-declarations -Wframe-larger-than=24000 -Werror' $(GO) build ./...
	$(MAKE) --always-make CFLAGS=-Werror build/lib/libgoccl-python.so build/lib/libnccl.so.2 build/lib/libgoccl-run.so \
		build/lib/libgoccl-share-gpu.so build/bin/goccl-bench-worker
	$(CXX) -fsyntax-only -Wall -Wextra -Werror torchext/module.cpp \
		$$($(PYTHON) -c 'from goccl._extension import compile_flags; print(*compile_flags())')

clean:
	rm -rf build dist python/*.egg-info
