# make frameworks          adds accelerate, Lightning and transformers to .venv/; the tests do that themselves
# make bench-training      steps of DDP and FSDP2 on two CPU ranks, against Gloo
# make bench-training-gpu  the same, with both ranks on one GPU
# make bench-overlap       the communication that DDP hides behind its backward pass; bench-overlap-gpu on a GPU
# make bench-core-share    the CPU time that goccl takes during training on a GPU
# make bench-scaling       DDP's efficiency from 1 to 8 CPU ranks, with a core each
# make bench-elastic       an elastic job's steps beside DDP's, its recovery, and its throughput beside torchrun's restarts
# make bench-startup       making a group and its first call, against Gloo

.PHONY: frameworks bench-training bench-training-gpu bench-overlap bench-overlap-gpu bench-core-share bench-scaling bench-elastic bench-startup

test-python test-examples test-gpu: frameworks

# Another interpreter is left as it is, and the tests skip what it lacks.
ifeq ($(PYTHON),$(VENV_PYTHON))
frameworks: .venv/.frameworks

.venv/.frameworks: .venv/.ready
	@echo "installing accelerate, Lightning and transformers in .venv/"
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --editable '.[frameworks]'
	@touch $@
endif

bench-training: extension
	$(PYTHON) benchmarks/training.py cpu $(BENCH_FLAGS)

bench-training-gpu: extension
	$(PYTHON) benchmarks/training.py cuda $(BENCH_FLAGS)

bench-overlap: extension
	$(PYTHON) benchmarks/overlap.py hidden $(BENCH_FLAGS)

bench-overlap-gpu: extension
	$(PYTHON) benchmarks/overlap.py hidden --device cuda $(BENCH_FLAGS)

bench-core-share: extension
	$(PYTHON) benchmarks/overlap.py core-share --device cuda $(BENCH_FLAGS)

bench-scaling: extension
	$(PYTHON) benchmarks/overlap.py scaling $(BENCH_FLAGS)

bench-elastic: extension
	$(PYTHON) benchmarks/elasticity.py $(BENCH_FLAGS)

bench-startup: extension
	$(PYTHON) benchmarks/training.py startup $(BENCH_FLAGS)
