# Each target sets up the environment that it needs. PYTHON picks the interpreter.
PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin
ARM := .venv-arm/usr/bin

.PHONY: demo test test-arm lint mutants

demo: .venv-demo/ready
	$(DEMO)/metalrnn demo $(ARGS)

test: .venv/ready
	$(DEV)/python -m pytest -n auto --dist worksteal $(ARGS)
ifeq ($(ARGS),)
	$(DEV)/python -m pytest -n auto --dist worksteal -p tests.pytorch.internals tests/pytorch
endif

# The CPU kernels as NEON code, under qemu. It shows wrong code, but neither speed nor weak memory
# ordering. Compiling under qemu is slow, so the kernels are kept, apart from the host's.
test-arm: export METALRNN_CACHE_DIR := $(CURDIR)/.venv-arm/cache
test-arm: .venv-arm/ready
	$(ARM)/python -m pytest tests/backend/cpu/test_kernels.py $(ARGS)
	$(ARM)/python -m metalrnn fuzz --device cpu --seed 0 --cases 40 --timeout 300

lint: .venv/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

mutants: .venv/ready
	$(DEV)/python -m tools.mutants $(ARGS)

# Only an environment whose last setup succeeded is kept. Any other is cleared, since it may hold
# the wrong interpreter. Apple's own python3 is too old.
define prepare
	@test -e $@ || $(PYTHON) -c 'import sys; v = sys.version_info; sys.exit(0 if v >= (3, 11) else \
		"metalrnn needs Python 3.11 or later, but $(PYTHON) is %d.%d. Install one (on a Mac: " \
		"brew install python@3.13), and run: make $(MAKECMDGOALS) PYTHON=python3.13" % v[:2])'
	test -e $@ || $(PYTHON) -m venv --clear $(@D)
	@rm -f $@
endef

.venv-demo/ready: pyproject.toml
	$(prepare)
	$(DEMO)/python -m pip install --quiet -e .
	touch $@

# The tests read silero-vad's weights and never import it, so its dependencies are left out.
# They read the metadata in PyObjC's wheel too, which is for macOS and so is unpacked aside.
.venv/ready: pyproject.toml Makefile
	$(prepare)
	$(DEV)/python -m pip install --quiet -e '.[dev]'
	$(DEV)/python -m pip install --quiet --no-deps 'silero-vad==6.3.*'
	$(DEV)/python -m pip install --quiet --no-deps --upgrade --target .venv/pyobjc \
		--only-binary :all: --platform macosx_14_0_arm64 'pyobjc-framework-Metal==13.1'
	touch $@

.venv-arm/ready: pyproject.toml tools/arm.sh
	tools/arm.sh .venv-arm $(PYTHON)
	touch $@
