# The fault campaign and its measurements. See docs/internals/testing.md.

GO ?= go
CHAOS_SEED ?= 1
CHAOS_TEST ?= build/test/chaos.test

.PHONY: chaos chaos-gpu chaos-gpu-binary chaos-elastic test-resets test-soak bench-recovery

chaos: tools
	$(GO) test -count=1 -timeout 0 -v -run Campaign ./tests/chaos -faults $(or $(CHAOS_FAULTS),1000) -seed $(CHAOS_SEED)

# For a machine that has no Go, build this elsewhere.
chaos-gpu-binary:
	CGO_ENABLED=1 $(GO) test -c -tags gpu -buildvcs=false -ldflags='-s -w' -o $(CHAOS_TEST) ./tests/chaos

chaos-gpu: $(if $(shell command -v $(GO)),chaos-gpu-binary)
	$(CHAOS_TEST) -test.v -test.parallel 4 -test.run Campaign -faults $(or $(CHAOS_FAULTS),50) -seed $(CHAOS_SEED)

# CHAOS_FLAGS may have -elastic-model=distilgpt2, which must be in Hugging Face's cache, or -elastic-device=cuda.
chaos-elastic: environment native
	GOCCL_TEST_PYTHON=$$($(PYTHON) -c 'import sys; print(sys.executable)') $(GO) test -count=1 -timeout 0 -v -run ElasticCampaign \
		./tests/network -elastic-faults $(or $(CHAOS_FAULTS),100) -elastic-seed $(CHAOS_SEED) $(CHAOS_FLAGS)

test-resets: extension
	GOCCL_TEST_PYTHON=$$($(PYTHON) -c 'import sys; print(sys.executable)') \
		$(GO) test -count=1 -timeout 0 -v -run TrainingThroughResets ./tests/network -resets 1000

test-soak: tools
	$(GO) test -count=1 -v -run MemoryStaysFlat ./tests/chaos -calls 10000000

bench-recovery: tools
	$(GO) test -timeout 0 -run '^$$' -bench Recovery -benchtime 100x ./tests/chaos
