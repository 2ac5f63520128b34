PYTHON ?= python3
VENV ?= .venv
# The tests of from_torch are skipped without PyTorch. `make test EXTRAS=dev,torch` runs them.
EXTRAS ?= dev

COMMA := ,
DEV_STAMP := $(VENV)/.installed-$(subst $(COMMA),-,$(EXTRAS))
# The compile extra has its own environment, since JAX warns at every start where it is installed.
COMPILE_VENV := $(VENV)-compile
INSTALL := -m pip install --quiet --upgrade --upgrade-strategy eager
PYTEST := pytest -q -n 2 --dist worksteal

.PHONY: demo test test-manual test-compile lint install-python312

# Plans a GPT-2 training step for eight devices, runs it and compares it with one device.
demo: $(VENV)/.installed
	$(VENV)/bin/shardplan plan gpt2-tiny --devices 8
	$(VENV)/bin/shardplan run gpt2-tiny --devices 8

test: $(DEV_STAMP)
	$(VENV)/bin/$(PYTEST) -m "not manual and not gpu_compiler"

# Runs the code on every page of the manual.
test-manual: $(DEV_STAMP)
	$(VENV)/bin/$(PYTEST) -m manual

# Tests `shardplan compile` with XLA's GPU compiler. It needs Linux, but no GPU.
test-compile: $(COMPILE_VENV)/.installed
	$(COMPILE_VENV)/bin/$(PYTEST) tests/commands/test_compile_command.py

lint: $(DEV_STAMP)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/pyright --pythonpath $(VENV)/bin/python

# Installs into the environment of PYTHON, such as a GPU image's Python 3.12, and keeps its JAX.
# The dependencies come first: --ignore-requires-python would also apply to their releases.
install-python312:
	$(PYTHON) -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; print(*project["dependencies"], sep="\n")' \
		| $(PYTHON) -m pip install --quiet --requirement /dev/stdin
	$(PYTHON) -m pip install --quiet --no-deps --ignore-requires-python .

$(VENV)/bin/python $(COMPILE_VENV)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python $(INSTALL) --editable .
	touch $@

$(DEV_STAMP): pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python $(INSTALL) --editable ".[$(EXTRAS)]"
	touch $@

$(COMPILE_VENV)/.installed: pyproject.toml | $(COMPILE_VENV)/bin/python
	$(COMPILE_VENV)/bin/python $(INSTALL) --editable ".[compile]" pytest pytest-xdist hypothesis
	touch $@
