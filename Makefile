# Every target sets up what it needs in .venv. To choose the interpreter: make PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test fuzz lint bench gpu

# Each target hands ARGS to its command: make bench ARGS="mlp --odd"
demo: .venv/has-demo
	$(BIN)/zyxc train $(ARGS)

test: .venv/has-test
	$(BIN)/pytest -n auto --dist loadgroup $(ARGS)

# Random programs against the interpreter: make fuzz ARGS="--device c --count 10000 --seed 1"
fuzz: .venv/has-test
	$(BIN)/python -m tests.fuzz $(ARGS)

# The optional libraries that the tests use also give mypy their types.
lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m bench $(ARGS)

# On a machine with a GPU: the tests that need one, then the race against PyTorch on it.
gpu: .venv/has-test .venv/has-bench
	@if command -v nvidia-smi >/dev/null; then $(MAKE) .venv/has-cuda || echo "Going on without CUDA"; fi
	$(BIN)/pytest -m gpu -n 4 --dist loadgroup
	$(BIN)/python -m bench --gpu $(ARGS)

# The name after "has-" is an extra in pyproject.toml.
.venv/has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing zyxc[$*] into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "zyxc needs Python 3.11 or newer: pass PYTHON=...")'
	$(PYTHON) -m venv .venv

# Two installs into one environment must not overlap.
.NOTPARALLEL:
