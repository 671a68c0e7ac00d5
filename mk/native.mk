# The libraries and the command. Each is built in a scratch directory and then moved into place, so that a running job
# keeps the file that it has mapped.

GO ?= go
NATIVE_CFLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -fPIC -fno-semantic-interposition -pthread -Wall -Wextra
SONAME := libgoccl.so.0
NATIVE_LIBS := build/lib/libgoccl-core.so build/lib/$(SONAME) build/lib/libnccl.so.2 build/lib/libgoccl-run.so build/lib/libgoccl-share-gpu.so
PACKAGE_FILES := pkgconfig/goccl.pc cmake/goccl/gocclConfig.cmake cmake/goccl/gocclConfigVersion.cmake
CHECKPOINT_SHIM := build/lib/libnccl-checkpoint-shim.so

PREFIX ?= /usr/local

.PHONY: native install profile
native: $(NATIVE_LIBS) $(CHECKPOINT_SHIM) build/lib/libgoccl-python.so build/bin/goccl build/bin/goccl-nvml build/lib/pkgconfig/nccl.pc \
	build/lib/libgoccl.so $(addprefix build/lib/,$(PACKAGE_FILES))

# $(call pkg_config,HEADERS) finds its files from its own place, so that a wheel can carry it.
pkg_config = printf '%s\n' 'libdir=$${pcfiledir}/..' 'includedir=$${pcfiledir}/$1' '' 'Name: nccl' \
	"Description: goccl's drop-in NCCL" 'Version: 2.32.3' 'Libs: -L$${libdir} -l:libnccl.so.2' 'Cflags: -I$${includedir}'

build/lib/pkgconfig/nccl.pc:
	@mkdir -p $(@D) && $(call pkg_config,../../../capi/include) >$@

build/lib/libgoccl.so: build/lib/$(SONAME)
	@ln -sf $(SONAME) $@

# $(call describe_package,LIB,HEADERS) writes the files for pkg-config and CMake. HEADERS is relative to LIB.
describe_package = version=$$(awk '/define GOCCL_VERSION_(MAJOR|MINOR|PATCH)/ { print $$3 }' core/version.h | paste -sd.) && \
	mkdir -p '$1/pkgconfig' '$1/cmake/goccl' && for file in $(PACKAGE_FILES); do \
	sed "s|@VERSION@|$$version|; s|@SONAME@|$(SONAME)|; s|@HEADERS@|$2|" capi/package/$$(basename $$file).in >'$1'/$$file || exit 1; done

$(addprefix build/lib/,$(PACKAGE_FILES)) &: $(wildcard core/version.h capi/package/*)
	@$(call describe_package,build/lib,../../capi/include)

# The drop-in, under the name that scripts written for NVIDIA's checkpoints preload.
$(CHECKPOINT_SHIM): build/lib/libnccl.so.2
	@cp $< $@.$$$$ && mv $@.$$$$ $@

install: native
	install -D -t '$(DESTDIR)$(PREFIX)/lib' $(NATIVE_LIBS) $(CHECKPOINT_SHIM)
	install -D -t '$(DESTDIR)$(PREFIX)/bin' build/bin/goccl*
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/include' capi/include/*.h
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/include/goccl' capi/include/goccl/*.h
	ln -sf libnccl.so.2 '$(DESTDIR)$(PREFIX)/lib/libnccl.so'
	ln -sf $(SONAME) '$(DESTDIR)$(PREFIX)/lib/libgoccl.so'
	$(call describe_package,$(DESTDIR)$(PREFIX)/lib,../include)
	$(call pkg_config,../../include) >'$(DESTDIR)$(PREFIX)/lib/pkgconfig/nccl.pc'

ifeq ($(shell command -v $(GO)),)

# Without Go, files that were built elsewhere are used as they are, whatever their timestamps.
$(NATIVE_LIBS) build/lib/libgoccl-python.so build/bin/goccl build/bin/goccl-nvml:
	@echo "Building $@ needs Go: install it from https://go.dev/dl/" >&2; exit 1

else

# Everything that Go may compile or embed. Directories are listed so that removing a file counts as a change.
native_sources = go.mod go.sum mk/native.mk $(shell find $(wildcard $1 core internal transport) \
	\( -name testdata -o -name front -o -name __pycache__ \) -prune -o ! -name '*_test.go' -print)
# gRPC's trace pages use templates, which keep the linker from dropping any unused method.
native_go = CGO_ENABLED=1 $(GO) build -tags grpcnotrace -buildvcs=false -ldflags='-s -w'
# The core's runtime takes its threads from the front: see capi/threads.h.
core_flags := -pgo capi/calls.pgo -buildmode=c-shared -ldflags='-s -w -extldflags=-Wl,--wrap=pthread_create'

# $(call native_build,COMPILER,INPUTS) is the recipe.
native_build = @echo "building $@" && mkdir -p $(@D) && scratch=$$(mktemp -d $(@D)/.tmp.XXXXXX) && \
	trap 'rm -rf "$$scratch"' EXIT INT TERM && $1 -o "$$scratch/$(@F)" $2 && mv "$$scratch/$(@F)" $@

build/lib/libgoccl-core.so: $(call native_sources,capi)
	$(call native_build,$(native_go) $(core_flags),./capi)

# The profile guides the compiler's inlining; a stale one only gains less. It records its program's path, hence the scratch directory.
profile:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && $(GO) test -c -trimpath -o "$$scratch/test" ./capi && \
		"$$scratch/test" -test.run '^$$' -test.bench SmallCalls -test.benchtime 10s -test.cpuprofile "$$scratch/profile" && \
		cp "$$scratch/profile" capi/calls.pgo

build/bin/goccl: $(call native_sources,cmd)
	$(call native_build,$(native_go),./cmd/goccl)

build/bin/goccl-nvml: go.mod go.sum mk/native.mk $(wildcard core/internal/topo/*.go core/internal/topo/nvml/*.go)
	$(call native_build,$(native_go),./core/internal/topo/nvml)

FRONT_COMMON := $(addprefix capi/front/,environment.c failure.c limits.c loader.c signals.c threads.c) \
	$(wildcard capi/*.h capi/front/*.h capi/include/*.h) core/version.h mk/native.mk

# A front stays mapped after dlclose, as the core does: its fork handlers must outlive the core's threads.
native_front = $(CC) $(NATIVE_CFLAGS) $(CFLAGS) -shared -s \
	-Wl,-soname,$(@F),--version-script,$(filter %.map,$^),-Bsymbolic-functions,-z,nodelete,-z,defs $(LDFLAGS)

build/lib/$(SONAME): capi/front/goccl.c capi/front/goccl.map $(FRONT_COMMON)
	$(call native_build,$(native_front),$(filter %.c,$^) -ldl)

build/lib/libgoccl-python.so: python/glue/glue.c python/glue/stable_abi.h build/lib/libgoccl.so
	$(call native_build,$(CC) $(NATIVE_CFLAGS) $(CFLAGS) -Icapi/include -shared -s $(LDFLAGS),$< -Lbuild/lib -lgoccl -Xlinker -rpath='$$ORIGIN')

build/lib/libnccl.so.2: $(wildcard capi/front/nccl*.c) capi/front/nccl.map $(FRONT_COMMON)
	$(call native_build,$(native_front),$(filter %.c,$^) -ldl)

# Whatever CFLAGS says, these libraries' calls of the real dlopen and dlsym must be jumps.
native_wrapper = $(CC) $(NATIVE_CFLAGS) $(CFLAGS) -O2 -foptimize-sibling-calls -shared -s -Wl,-Bsymbolic-functions $(LDFLAGS)

build/lib/libgoccl-run.so: capi/front/run.c $(addprefix capi/sharegpu/,worker.c share_gpu.h) mk/native.mk
	$(call native_build,$(native_wrapper),$(filter %.c,$^) -ldl)

build/lib/libgoccl-share-gpu.so: $(addprefix capi/sharegpu/,numbers.c lookup.c driver.c runtime.c nvml.c share_gpu.h) mk/native.mk
	$(call native_build,$(native_wrapper),$(filter %.c,$^) -ldl)

endif
