# make kernels            compiles the CUDA kernels to the PTX and the machine code that are embedded
#                         KERNEL_ARCHS=90 assembles for that architecture alone, and KERNEL_ARCHS= for none
# make check-kernels      fails if either is stale
# make gpu-test-binaries  builds the Go tests that need a GPU, for a machine that has no Go
# make test-gpu-go        runs them, on every GPU that they find
# make sanitize-gpu       runs the kernels over each kind of connection under compute-sanitizer
# make bench-peers        times kernels over peer memory by protocol, and beside NVIDIA's NCCL if NCCL=path names it
# make bench-connections  times each kind of connection, and an all-to-all, also beside NCCL=path

GO ?= go

# A driver refuses PTX from a newer toolkit, so the compiler is the oldest of CUDA 12.
NVRTC_VERSION := 12.0.140
NVRTC_HOME ?= $(HOME)/.cache/goccl/nvrtc-$(NVRTC_VERSION)
nvrtc_libraries := $(NVRTC_HOME)/nvidia/cuda_nvrtc/lib
kernels_dir := core/internal/gpu/kernels

# Machine code for an architecture serves every GPU of that major version. Each is assembled by the oldest release that
# knows it, so that the oldest driver for such a GPU loads it.
all_kernel_archs := 80 90 100 120
KERNEL_ARCHS ?= $(all_kernel_archs)
ptxas_version_80 := 12.0.140
ptxas_version_90 := 12.0.140
ptxas_version_100 := 12.8.93
ptxas_version_120 := 12.8.93
ptxas_for = $(HOME)/.cache/goccl/ptxas-$(or $(ptxas_version_$1),$(error KERNEL_ARCHS takes $(all_kernel_archs), not $1))/nvidia/cuda_nvcc/bin/ptxas

GPU_TEST ?= build/test/gpu.test
GPU_TEST_ARGS ?=

.PHONY: kernels check-kernels gpu-test-binaries test-gpu-go sanitize-gpu bench-peers bench-connections

install_compiler = $$(test -x .venv/bin/python && echo .venv/bin/python || echo python3) -m pip install --quiet --no-deps \
	--disable-pip-version-check

$(nvrtc_libraries)/libnvrtc.so.12:
	$(install_compiler) --target $(NVRTC_HOME) nvidia-cuda-nvrtc-cu12==$(NVRTC_VERSION)

$(HOME)/.cache/goccl/ptxas-%/nvidia/cuda_nvcc/bin/ptxas:
	$(install_compiler) --target $(abspath $(@D)/../../..) nvidia-cuda-nvcc-cu12==$*

shipped_kernels := $(addprefix $(kernels_dir)/,kernels.ptx peer.ptx onesided.ptx)
embedded_kernels := $(shipped_kernels) tests/gpu/testdata/device.ptx
compiled_kernels := $(addprefix build/ptx/,$(embedded_kernels))
device_headers := capi/include/goccl_device.h $(wildcard capi/include/goccl/*.h)

$(compiled_kernels): build/ptx/%.ptx: %.cu $(wildcard $(kernels_dir)/*.h) $(device_headers) $(kernels_dir)/compile.py \
		$(nvrtc_libraries)/libnvrtc.so.12
	@mkdir -p $(@D)
	python3 $(kernels_dir)/compile.py $(nvrtc_libraries) $< $@ capi/include

kernels: $(compiled_kernels) $(foreach arch,$(KERNEL_ARCHS),$(call ptxas_for,$(arch)))
	@for file in $(embedded_kernels); do cp build/ptx/$$file $$file; done
	python3 $(kernels_dir)/assemble.py $(shipped_kernels) $(foreach arch,$(KERNEL_ARCHS),--arch $(arch) $(call ptxas_for,$(arch)))

check-kernels: $(compiled_kernels)
	@for file in $(embedded_kernels); do cmp -s build/ptx/$$file $$file || \
		{ echo "$$file is stale: run make kernels" >&2; exit 1; }; done
	@python3 $(kernels_dir)/assemble.py $(shipped_kernels) --check $(all_kernel_archs)

gpu-test-binaries:
	CGO_ENABLED=1 $(GO) test -c -tags gpu -buildvcs=false -ldflags='-s -w' -o $(GPU_TEST) ./tests/gpu

test-gpu-go: $(if $(shell command -v $(GO)),gpu-test-binaries)
	@test -x $(GPU_TEST) || \
		{ echo "$(GPU_TEST) is missing: install Go, or make gpu-test-binaries elsewhere" >&2; exit 1; }
	$(GPU_TEST) -test.timeout=10m $(GPU_TEST_ARGS)

SANITIZERS ?= memcheck synccheck racecheck

sanitize-gpu:
	for tool in $(SANITIZERS); do $(MAKE) test-gpu-go GPU_TEST_ARGS="-test.v -test.run=Briefly -sanitizer=$$tool" || exit; done

build/bin/threads: benchmarks/threads.c
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 -Wall -Wextra $(CFLAGS) $(LDFLAGS) -o $@ $< -ldl -lpthread

peer_kernels := build/lib/libnccl.so.2,GOCCL_PEER_KERNELS=1
peer_queues := $(peer_kernels),NCCL_LOCAL_REGISTER=0
peer_variants = goccl=$(peer_kernels) $(foreach name,LL LL128 Simple,$(name)=$(peer_queues),NCCL_PROTO=$(name)) \
	in-place=$(peer_kernels),NCCL_PROTO=Simple
nvidia_variant = NCCL=$(NCCL),NCCL_MULTI_RANK_GPU_ENABLE=1,NCCL_MAX_CTAS=$$((128 / ranks))

bench-peers: native build/bin/threads
	for ranks in 2 4; do for mode in '' -q; do \
		CUDA_DEVICE_MAX_CONNECTIONS=32 build/bin/threads $$mode $$ranks 8,4096,65536,262144,1048576,4194304,33554432,268435456 \
			$(if $(NCCL),$(nvidia_variant)) $(peer_variants) || exit; \
	done; done

# Seconds that each table of bench-connections may take.
TABLE_TIMEOUT ?= 25

up_to_32M := 8,16384,262144,1048576,4194304,33554432
up_to_256M := $(up_to_32M),268435456
pair_sizes := 4096,32768,262144,1048576,4194304
over_sockets := NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_NET=Socket GOCCL_TLS=0

# $(call connections_table,TITLE,RANK COUNTS,SETTINGS OF BOTH LIBRARIES,OPTIONS,SIZES) is a shell command that sets `failed`.
# Each table has its own process, since NCCL reads these settings only once. Between ranks of one GPU, NCCL ignores
# NCCL_P2P_DISABLE unless its p2pCanConnect is changed to obey it. So each table ends with the transports in NCCL's log.
connections_table = for ranks in $2; do \
	printf '\n== %s\n' '$1'; : >"$$log"; \
	CUDA_DEVICE_MAX_CONNECTIONS=32 NCCL_SOCKET_IFNAME=lo $3 timeout --verbose --kill-after=2 $(TABLE_TIMEOUT) \
		build/bin/threads $4 $$ranks $5 $(if $(NCCL),$(logging_nvidia_variant)) goccl=$(peer_kernels) || \
		failed="$$failed [$1, $$ranks ranks]"; \
	grep -Eo 'via (P2P|SHM|NET/[A-Za-z]+)|WARN .*' "$$log" | sort -u | sed 's/^/NCCL: /'; \
	done
logging_nvidia_variant = $(nvidia_variant),NCCL_DEBUG=INFO,NCCL_DEBUG_FILE="$$log"

bench-connections: native build/bin/threads
	@failed=; log=$$(mktemp) || exit; trap 'rm -f "$$log"' EXIT; \
	$(call connections_table,all-reduce over host memory,2 4,NCCL_P2P_DISABLE=1,-p,$(up_to_256M)); \
	$(call connections_table,all-reduce over sockets,2 4,$(over_sockets),,$(up_to_32M)); \
	$(call connections_table,all-reduce through slots in peer memory,2 4,NCCL_LOCAL_REGISTER=0,,268435456); \
	$(call connections_table,all-to-all over peer memory,8,,-a,$(pair_sizes)); \
	test -z "$$failed" || { echo "These failed:$$failed" >&2; exit 1; }
