.DEFAULT_GOAL := build

include mk/*.mk

.PHONY: build
build: native
