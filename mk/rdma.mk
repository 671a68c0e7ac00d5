# make test-rdma   runs libfabric's verbs providers on Soft-RoCE, in a qemu guest. See docs/internals/testing.md.

GO ?= go
RDMA_SUITES ?= links collectives faults
RDMA_KERNEL ?= $(HOME)/.cache/goccl/guest-kernel
rdma_faults = $(or $(CHAOS_FAULTS),200)

.PHONY: test-rdma

$(RDMA_KERNEL)/vmlinuz:
	$(call need,apt-get,the guest's kernel comes from Debian's packages)
	tests/rdma/fetch-kernel.sh $(RDMA_KERNEL)

test-rdma: tools $(RDMA_KERNEL)/vmlinuz
	$(call need,qemu-system-x86_64,install qemu-system-x86)
	$(call need,busybox,install busybox-static)
	$(call need,rdma,install iproute2)
	CGO_ENABLED=1 $(GO) test -c -tags rdma -buildvcs=false -o build/rdma/bin/ ./transport/fabric ./tests/chaos
	tests/rdma/boot.sh $(RDMA_KERNEL) build/rdma $$((900 + 30 * $(rdma_faults))) \
		./suites.sh $(rdma_faults) $(CHAOS_SEED) $(RDMA_SUITES)
