# The interpreter of .venv, as a version or a path. uv finds it, or downloads it if it is not installed.
PYTHON ?= $(shell cat .python-version)
# Options of `make installed`; see `.ci/installed.py --help`.
PYTHONS ?= 3.14 3.15
SOURCE ?= wheel
JOBS ?= all

BIN := .venv/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile
UV := .bootstrap/bin/uv

.PHONY: run test lint validate gpu installed

run: .venv/installed
	$(BIN)/kallen generate cards/ee_tt_chain_1000.toml --events 10000 --output events.lhe.gz --force

test: .venv/installed-for-tests
	$(PYTEST) -m "not slow"

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

validate: .venv/installed-for-tests
	$(PYTEST) -m slow
	$(BIN)/python -m validation

gpu: .venv/installed-for-tests
	$(BIN)/pip install --quiet --editable ".[cuda]"
	$(BIN)/python -m benchmarks.gpu

installed: .venv/created
	$(BIN)/python .ci/installed.py --source $(SOURCE) --jobs $(JOBS) $(PYTHONS)

# python3 starts outside the checkout, where pyenv does not read .python-version: that version may not be installed.
$(UV):
	cd / && python3 -m venv --clear "$(CURDIR)/.bootstrap"
	.bootstrap/bin/pip install --quiet "uv>=0.14.1"

# pip installs the packages, so that the user's pip configuration (index, proxy, certificates) applies.
.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear --no-project --python "$(PYTHON)" .venv
	$(BIN)/python -m ensurepip --default-pip >/dev/null
	touch $@

.venv/installed: pyproject.toml .venv/created
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable ".[test]"
	touch $@
