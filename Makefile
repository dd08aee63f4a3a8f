# Each target sets up the environment that it needs. PYTHON picks the interpreter.
PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin

.PHONY: demo test lint mutants

demo: .venv-demo/ready
	$(DEMO)/metalrnn demo $(ARGS)

test: .venv/ready
	$(DEV)/python -m pytest -n auto $(ARGS)
ifeq ($(ARGS),)
	$(DEV)/python -m pytest -n auto -p tests.pytorch.internals tests/pytorch
endif

lint: .venv/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

mutants: .venv/ready
	$(DEV)/python -m tools.mutants $(ARGS)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/python -m pip install --quiet -e .
	touch $@

# The tests read silero-vad's weights and never import it, so its dependencies are left out.
.venv/ready: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(DEV)/python -m pip install --quiet -e '.[dev]'
	$(DEV)/python -m pip install --quiet --no-deps 'silero-vad==6.3.*'
	touch $@
