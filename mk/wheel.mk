# The wheel, for manylinux_2_28. It has the backend for the torch of PYTHON, and of each interpreter in WHEEL_PYTHONS.

WHEEL_PYTHONS ?=
WHEEL_TOOLS := $(HOME)/.cache/goccl/manylinux
WHEEL_TREE := build/wheel
machine := $(shell uname -m)
wheel_compiler = $(WHEEL_TOOLS)/bin/$(machine)-conda-linux-gnu-$1

# Debian keeps Python's pyconfig.h among the system's headers. The old compiler gets that folder alone, since the rest belong to a newer glibc.
multiarch := $(machine)-linux-gnu
python_headers := $(WHEEL_TREE)/python-headers

.PHONY: wheel

# The compiler links to glibc 2.28. The second environment has the C++ library of that time, which is GCC 8's.
$(WHEEL_TOOLS)/.ready:
	$(call need,micromamba,it installs a compiler for old systems)
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(@D) --override-channels --channel conda-forge \
		gxx_linux-$(subst x86_,,$(machine))=12 sysroot_linux-$(subst x86_,,$(machine))=2.28 patchelf
	micromamba create --yes --quiet --prefix $(@D)/old --override-channels --channel conda-forge --no-deps libstdcxx-ng=8.5
	touch $@

# It builds in a copy of the tree, so that the checkout keeps its own libraries.
wheel: environment $(WHEEL_TOOLS)/.ready
	rm -rf $(WHEEL_TREE) && mkdir -p $(WHEEL_TREE)
	git ls-files -z --cached --others --exclude-standard | xargs -0 cp --no-dereference --parents --target-directory $(WHEEL_TREE)
	CC=$(call wheel_compiler,gcc) CXX=$(call wheel_compiler,g++) $(MAKE) -C $(WHEEL_TREE) native
	mkdir -p $(python_headers)/$(multiarch)
	$(foreach folder,$(wildcard /usr/include/$(multiarch)/python3*),ln -s $(folder) $(python_headers)/$(multiarch);)
	for python in $(PYTHON) $(WHEEL_PYTHONS); do \
		CPATH=$(abspath $(python_headers)) CXX=$(call wheel_compiler,g++) PYTHONPATH=$(WHEEL_TREE)/python $$python -m goccl._extension --for-wheel \
			$(WHEEL_TOOLS)/old/lib/libstdc++.so.6 -static-libstdc++ || exit 1; done
	$(PYTHON) -m pip install --quiet --disable-pip-version-check auditwheel
	$(PYTHON) -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir $(WHEEL_TREE)/dist ./$(WHEEL_TREE)
	PATH=$$PATH:$(WHEEL_TOOLS)/bin $(PYTHON) -m auditwheel repair --plat manylinux_2_28_$(machine) --only-plat \
		--exclude 'libc10.so' --exclude 'libtorch*' --exclude 'libgoccl*' --wheel-dir dist $(WHEEL_TREE)/dist/*.whl
	@ls -t dist/*.whl | head -1
