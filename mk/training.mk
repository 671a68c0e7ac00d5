# make frameworks          adds accelerate, Lightning and transformers to .venv/; the tests do that themselves
# make bench-training      steps of DDP and FSDP2 on two CPU ranks, against Gloo
# make bench-training-gpu  the same, with both ranks on one GPU
# make bench-startup       making a group and its first call, against Gloo

.PHONY: frameworks bench-training bench-training-gpu bench-startup

test-python test-gpu: frameworks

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

bench-startup: extension
	$(PYTHON) benchmarks/training.py startup $(BENCH_FLAGS)
