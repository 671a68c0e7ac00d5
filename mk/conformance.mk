# PyTorch's own distributed tests, with goccl and with Gloo. See docs/internals/conformance.md.

CONFORMANCE_ARGS ?=
CONFORMANCE = $(PYTHON) tests/conformance/run.py $(CONFORMANCE_ARGS)

.PHONY: conformance conformance-gpu
conformance: extension
	$(CONFORMANCE)

conformance-gpu: extension
	$(CONFORMANCE) --part gpu
	$(CONFORMANCE) --part gpu-training
