# make kernels            compiles the CUDA kernels to the PTX that is embedded
# make check-kernels      fails if that PTX is stale
# make gpu-test-binaries  builds the Go tests that need a GPU, for a machine that has no Go
# make test-gpu-go        runs them

GO ?= go

# A driver refuses PTX from a newer toolkit, so the compiler is the oldest of CUDA 12.
NVRTC_VERSION := 12.0.140
NVRTC_HOME ?= $(HOME)/.cache/goccl/nvrtc-$(NVRTC_VERSION)
nvrtc_libraries := $(NVRTC_HOME)/nvidia/cuda_nvrtc/lib
kernels_dir := core/internal/gpu/kernels

GPU_TEST ?= build/test/gpu.test
GPU_TEST_ARGS ?=

.PHONY: kernels check-kernels gpu-test-binaries test-gpu-go

$(nvrtc_libraries)/libnvrtc.so.12:
	$$(test -x .venv/bin/python && echo .venv/bin/python || echo python3) -m pip install --quiet --no-deps \
		--disable-pip-version-check --target $(NVRTC_HOME) nvidia-cuda-nvrtc-cu12==$(NVRTC_VERSION)

build/kernels.ptx: $(kernels_dir)/kernels.cu $(kernels_dir)/compile.py $(nvrtc_libraries)/libnvrtc.so.12
	@mkdir -p build
	python3 $(kernels_dir)/compile.py $(nvrtc_libraries) $< $@

kernels: build/kernels.ptx
	cp $< $(kernels_dir)/kernels.ptx

check-kernels: build/kernels.ptx
	@cmp -s $< $(kernels_dir)/kernels.ptx || \
		{ echo "$(kernels_dir)/kernels.ptx is stale: run make kernels" >&2; exit 1; }

gpu-test-binaries:
	CGO_ENABLED=1 $(GO) test -c -tags gpu -buildvcs=false -ldflags='-s -w' -o $(GPU_TEST) ./tests/gpu

test-gpu-go: $(if $(shell command -v $(GO)),gpu-test-binaries)
	@test -x $(GPU_TEST) || \
		{ echo "$(GPU_TEST) is missing: install Go, or make gpu-test-binaries elsewhere" >&2; exit 1; }
	$(GPU_TEST) -test.timeout=10m $(GPU_TEST_ARGS)
