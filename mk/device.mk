# make device-examples  builds the examples of the device API, with nvcc
# make bench-exchange   times the low-latency all-to-all against the ordinary one, between threads on one GPU

NVCC ?= nvcc
NVCC_FLAGS ?= -arch=native

# NVIDIA's headers, of the release whose device API the drop-in has.
NCCL_DEVICE_HEADERS := $(HOME)/.cache/goccl/nccl-2.28.9/nvidia/nccl/include

.PHONY: device-examples bench-exchange

# $(call cuda_program,FLAGS) is the recipe.
cuda_program = @echo "building $@" && mkdir -p $(@D) && $(NVCC) -std=c++17 -O2 $(NVCC_FLAGS) -o $@ $< -Lbuild/lib $1 -Xlinker -rpath='$$ORIGIN/../lib'
goccl_program_inputs := examples/device_common.h $(wildcard capi/include/goccl*.h capi/include/goccl/*.h)

build/bin/fused_all_reduce build/bin/network_put: build/bin/%: examples/%.cu $(goccl_program_inputs) | native
	$(call cuda_program,-Icapi/include -lgoccl)

build/bin/exchange: benchmarks/exchange.cu $(goccl_program_inputs) | native
	$(call cuda_program,-Icapi/include -lgoccl)

build/bin/nvidia_device build/bin/nvidia_lost_peer: build/bin/%: tests/clients/programs/%.cu | native $(NCCL_DEVICE_HEADERS)/nccl.h
	$(call cuda_program,--expt-relaxed-constexpr -I$(NCCL_DEVICE_HEADERS) -l:libnccl.so.2)

device-examples: build/bin/fused_all_reduce build/bin/network_put

bench-exchange: build/bin/exchange
	for ranks in 2 4; do CUDA_DEVICE_MAX_CONNECTIONS=32 $< $$ranks 1024 || exit; done
	CUDA_DEVICE_MAX_CONNECTIONS=32 GOCCL_PEER_KERNELS=1 $< 2 1024
