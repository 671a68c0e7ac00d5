# `goccl bench`: its C worker, the MPIs that it compares with, and the sweeps that docs/internals/performance.md quotes.

BENCH_C = build/bin/goccl bench
BENCH = $(BENCH_C) --python $(PYTHON) --type float32,bfloat16
BENCH_NETWORK = $(BENCH_C) --python $(PYTHON) --api torch --type float32 --rounds 3
BENCH_PEERS := $(HOME)/.cache/goccl

native: build/bin/goccl-bench-worker

build/bin/goccl-bench-worker: $(wildcard cmd/goccl/worker/*.[ch])
	@echo "building $@" && mkdir -p $(@D)
	@$(CC) -std=gnu11 -O2 -Wall -Wextra $(CFLAGS) $(LDFLAGS) -s -o $@.$$$$ $(filter %.c,$^) -ldl && mv $@.$$$$ $@

on_cpus := bench-host bench-sums bench-shared-memory bench-growth bench-cores bench-hosts bench-networks bench-compression bench-codec bench-convergence bench-encryption bench-numpy bench-put bench-startup bench-training bench-overlap bench-scaling \
	footprint bench-recovery bench-elastic test-soak bench-cliffs
on_gpu := bench-gpu bench-staging footprint-gpu bench-nccl bench-peers bench-connections bench-exchange bench-training-gpu bench-overlap-gpu bench-core-share \
	bench-convergence-gpu

.PHONY: peers bench $(on_cpus) $(on_gpu)

# One at a time, whatever -j says. One that fails does not stop the rest.
bench:
	@failed=; for target in $(on_cpus) $$(nvidia-smi -L >/dev/null 2>&1 && echo $(on_gpu)); do \
		printf '\n== make %s\n' $$target; $(MAKE) --no-print-directory $$target || failed="$$failed $$target"; done; \
	test -z "$$failed" || { echo "These failed:$$failed" >&2; exit 1; }

peers: $(BENCH_PEERS)/mpich/bin/mpirun $(BENCH_PEERS)/openmpi/bin/mpirun

$(BENCH_PEERS)/%/bin/mpirun:
	@command -v micromamba >/dev/null || { echo "Installing $* needs micromamba on PATH" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(BENCH_PEERS)/$* --override-channels --channel conda-forge $*

# Without micromamba, these find the MPIs on the path.
bench-host bench-growth bench-cores bench-hosts bench-cliffs: $(if $(shell command -v micromamba),peers)

two_cpus = $$($(PYTHON) -c 'import os; print(*sorted(os.sched_getaffinity(0))[:2], sep=",")')

bench-host: extension
	$(BENCH_C) --size 8..4Kx8,16K..256Mx4 --rounds 9 --time 50ms --peers mpich,openmpi --plot docs/all-reduce.svg $(BENCH_FLAGS)
	$(BENCH_C) --type float32,bfloat16,float16 --size 64K,1M,16M,256M --time 50ms $(BENCH_FLAGS)
	$(BENCH_C) --op broadcast,reduce,all_gather,reduce_scatter,all_to_all,gather,scatter,send_recv \
		--size 8,512,4K,64K,1M,16M,128M --time 30ms $(BENCH_FLAGS)
	$(BENCH_C) --work --op all_reduce,broadcast,all_gather,all_to_all,gather,scatter,send_recv --size 64K..16Mx4,32M --time 20ms $(BENCH_FLAGS)
	$(BENCH) --api torch --size 8,4K,64K,1M,32M,256M $(BENCH_FLAGS)
	$(BENCH_C) --python $(PYTHON) --api torch --op all_gather,reduce_scatter --size 8,4K,64K,1M,32M,256M --rounds 3 --time 50ms $(BENCH_FLAGS)
	$(PYTHON) benchmarks/torch_overhead.py
	taskset -c $(two_cpus) $(BENCH) --api torch --ranks 8 --size 8,4K,64K,1M,32M,256M --rounds 3 $(BENCH_FLAGS)

bench-sums: native
	$(GO) test ./core/internal/reduce -run '^$$' -bench Sums -cpu 1
	$(BENCH_C) --work --peers none --type float32,float8_e4m3fn,float8_e5m2 --size 64K,1M,32M,256M --time 50ms $(BENCH_FLAGS)

bench-shared-memory: extension
	$(BENCH_C) --shared-memory --work --peers none --op all --size 1M,4M,32M --time 30ms $(BENCH_FLAGS)
	$(PYTHON) benchmarks/shared_buffers.py

bench-growth: native
	$(BENCH_C) --size 256M,2560M --rounds 3 $(BENCH_FLAGS)
	$(BENCH_C) --ranks 4,40 --peers openmpi --size 8,4K,64K,1M,16M --rounds 5 $(BENCH_FLAGS)

bench-cores: native
	$(BENCH_C) --ranks 8 --peers openmpi --size 64K..256Mx4 --rounds 3 --time 30ms $(BENCH_FLAGS)

bench-put: tools
	$(GO) test ./core -run '^$$' -bench PutBesideSend

bench-cliffs: environment native
	$(PYTHON) benchmarks/cliffs.py --peers openmpi $(BENCH_FLAGS)

bench-gpu: extension
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BENCH) --api torch --device cuda --work --ranks 2,4 --size 4K,1M,32M,256M --rounds 3 $(BENCH_FLAGS)

bench-staging: extension
	for expandable in False True; do PYTORCH_CUDA_ALLOC_CONF=expandable_segments:$$expandable CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} \
		$(BENCH_C) --python $(PYTHON) --api torch --device cuda --work --peers none --also GOCCL_REGISTER_ALL=1 \
			--size 1M,256M --rounds 3 $(BENCH_FLAGS) || exit; done

footprint-gpu:
	$(MAKE) test-gpu-go GPU_TEST_ARGS='-test.v -test.run="MemoryAdded|AWaitingRank|AProxySleeps"'

# NCCL is the path of NVIDIA's libnccl.so.2, from 2.30. Without it, these time goccl alone.
bench-nccl: native build/bin/threads
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BENCH_C) --device cuda --work $(if $(NCCL),--lib $(NCCL)) \
		--size 4K,1M,32M,256M --rounds 3 $(BENCH_FLAGS)
	$(PYTHON) benchmarks/gpu_memory.py build/lib/libnccl.so.2 $(NCCL)
	for ranks in 2 4; do CUDA_DEVICE_MAX_CONNECTIONS=32 build/bin/threads $$ranks 8,4096,65536,1048576,33554432,268435456 \
		$(if $(NCCL),$(nvidia_variant)) goccl=build/lib/libnccl.so.2 || exit; done

BOTH_ORDERS := --also GOCCL_REPRODUCIBLE=0

bench-hosts: extension
	$(BENCH) --hosts 2 --size 8,512,4K,64K,1M,32M,256M --rounds 9 $(BENCH_FLAGS)
	$(BENCH) --ranks 4 --hosts 4 --link 1Gbit/s --size 32M --rounds 3 $(BOTH_ORDERS) $(BENCH_FLAGS)
	$(BENCH) --ranks 4 --hosts 2 --link 1Gbit/s --size 32M --rounds 3 $(BOTH_ORDERS) $(BENCH_FLAGS)
	$(PYTHON) benchmarks/model.py

bench-networks: extension
	$(BENCH_NETWORK) --hosts 2 --link 400Mbit/s --delay 100ms --size 96M $(BENCH_FLAGS)
	$(BENCH_NETWORK) --hosts 2 --link 1Gbit/s --delay 40ms --size 96M $(BENCH_FLAGS)
	$(BENCH_NETWORK) --ranks 4 --hosts 4 --link 1Gbit/s --sites 2 --site-link 100Mbit/s --delay 40ms --size 32M $(BENCH_FLAGS)
	$(BENCH_NETWORK) --hosts 2 --cables 400Mbit/s,200Mbit/s --size 64M $(BENCH_FLAGS)
	$(GO) test ./tests/network -run '^$$' -bench . -benchtime 1x

GRADIENTS := $(BENCH_PEERS)/gradients
on_gradients = $(BENCH_C) --python $(PYTHON) --api torch --rounds 3 --data $(GRADIENTS) --size 32M
with_it_off = --peers none --also GOCCL_COMPRESSION=off

$(GRADIENTS)/7.f32: | environment
	$(PYTHON) -m pip install --quiet --disable-pip-version-check transformers
	$(PYTHON) benchmarks/gradients.py $(@D)

bench-compression: extension $(GRADIENTS)/7.f32
	$(on_gradients) --ranks 4 --hosts 4 --link 300Mbit/s --type bfloat16,float32 $(BENCH_FLAGS)
	$(on_gradients) --ranks 4 --hosts 2 --link 300Mbit/s --type bfloat16 $(BENCH_FLAGS)
	$(on_gradients) --ranks 4 --hosts 4 --link 300Mbit/s --type int32 --data random $(with_it_off) $(BENCH_FLAGS)
	$(on_gradients) --hosts 2 --type bfloat16 --size 64K,1M --rounds 15 $(with_it_off) $(BENCH_FLAGS)
	$(on_gradients) --ranks 4 --hosts 4 --link 100Mbit/s --bits 8 $(BENCH_FLAGS)
	$(on_gradients) --ranks 4 --hosts 4 --link 100Mbit/s --bits 4 $(BENCH_FLAGS)
	GOCCL_COMPRESSION=off $(on_gradients) --ranks 8 --hosts 8 --link 100Mbit/s --reducers 8 $(BENCH_FLAGS)

bench-codec: environment $(GRADIENTS)/7.f32
	$(GO) test ./internal/codec -run '^$$' -bench File -cpu 1 -gradients $(GRADIENTS)/0.f32
	$(PYTHON) -m pip install --quiet --disable-pip-version-check zipnn zstandard
	$(PYTHON) benchmarks/other_codecs.py $(GRADIENTS)/0.f32

bench-convergence: extension
	$(PYTHON) benchmarks/convergence.py cpu $(BENCH_FLAGS)

# Processes that share a GPU take turns faster with one queue each.
bench-convergence-gpu: extension
	CUDA_DEVICE_MAX_CONNECTIONS=1 $(PYTHON) benchmarks/convergence.py cuda $(BENCH_FLAGS)

# What TLS costs: in a slow link's speed, and in CPU time when no link holds it back.
bench-encryption: native
	$(BENCH_C) --ranks 4 --hosts 4 --link 1Gbit/s --size 32M --rounds 3 --peers none --also GOCCL_TLS=0 $(BENCH_FLAGS)
	$(GO) test -count=1 -v ./tests/network -run CostOfProtection -gigabytes 4

numpy_beside = MPI4PY_LIBMPI=$(BENCH_PEERS)/$1/lib $(BENCH_PEERS)/$1/bin/mpirun -n 2 --bind-to core $2 $(PYTHON) benchmarks/arrays.py

bench-numpy: environment native peers
	$(PYTHON) -m pip install --quiet --disable-pip-version-check mpi4py
	UCX_TLS=self,sm FI_PROVIDER=shm,tcp,sockets FI_TCP_IFACE=lo $(call numpy_beside,mpich)
	OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader $(call numpy_beside,openmpi,--allow-run-as-root)

footprint: extension
	GOCCL_TEST_PYTHON=$$($(PYTHON) -c 'import sys; print(sys.executable)') \
		$(GO) test -count=1 -timeout 0 -v ./tests/footprint -bench Growth -benchtime 1x -full $(BENCH_FLAGS)
