# Every target sets up what it needs in .venv. To choose the interpreter: make PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow floors fuzz lint bench gpu

# Each target hands ARGS to its command: make bench ARGS="mlp --odd"
demo: .venv/has-demo
	$(BIN)/zyxc train $(ARGS)

test: .venv/has-test
	$(BIN)/pytest -n auto --dist loadgroup --suite quick $(ARGS)

test-slow: .venv/has-test
	$(BIN)/pytest -n auto --dist loadgroup --suite slow $(ARGS)

# A few tests of each library, with the oldest release of it that pyproject.toml allows.
FLOOR_TESTS := tests/cli/test_failures.py tests/cli/test_doctor.py::test_a_gpu_is_checked \
	tests/onnx/test_commands.py tests/io/test_weights.py tests/report/test_page.py \
	tests/farm/test_members.py tests/distributed/test_commands.py::test_the_manuals_example_runs_on_two_ranks
floors: .venv/has-test .venv/floors/installed
	PYTHONPATH=$(CURDIR)/.venv/floors PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist -n auto --dist loadgroup $(or $(ARGS),$(FLOOR_TESTS))

# Random programs against the interpreter: make fuzz ARGS="--device c --count 10000 --seed 1"
fuzz: .venv/has-test
	$(BIN)/python -m tests.fuzz $(ARGS)

# The optional libraries that the tests use also give mypy their types.
lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench .venv/openvino
	$(BIN)/python -m bench $(ARGS)

# On a machine with a GPU: a sample of the tests, then races against torch.compile in F32 and BF16.
GPU_RACE := $(BIN)/python -m bench --gpu --peers torch.compile --tune 10 --rounds 3 --turn 0.2
gpu: .venv/has-test .venv/has-bench
	@if command -v nvidia-smi >/dev/null; then $(MAKE) .venv/has-cudnn || echo "Going on without CUDA"; fi
	$(BIN)/pytest -m gpu -n 8 --dist loadgroup $(ARGS)
	$(GPU_RACE) mlp gpt
	$(GPU_RACE) --large matmul
	$(GPU_RACE) --large --precision bf16

# The name after "has-" is an extra in pyproject.toml.
.venv/has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing zyxc[$*] into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

# In no extra, since it requires a telemetry package that it runs well without.
.venv/openvino: | $(BIN)/pip
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-deps openvino
	@touch $@

# hipRTC, which compiles for AMD's GPUs without one. The tests that need it find it here.
.venv/rocm: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge hip-runtime-amd=6.3

.venv/floors/installed: pyproject.toml tools/floors.py | $(BIN)/pip
	@echo "Installing the oldest supported libraries into $(@D)"
	@rm -rf $(@D)
	@$(BIN)/python tools/floors.py >.venv/floors.txt
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts \
		--target $(@D) --requirement .venv/floors.txt
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "zyxc needs Python 3.11 or newer: pass PYTHON=...")'
	$(PYTHON) -m venv .venv

# Two installs into one environment must not overlap.
.NOTPARALLEL:
