VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

.PHONY: install demo test test-slow coverage benchmarks lint contracts pins

install: .venv/base.installed

demo: install
	$(BIN)/fedledger demo

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_OPTIONS)

test: .venv/dev.installed
	$(PYTEST) -m "not slow"

# The tutorial, other chains, faults, fuzzing and an S3 server.
test-slow: .venv/dev.installed node_modules
	$(PYTEST) -m slow

# The tests of `make test`, with the branches that they take in every process.
coverage: .venv/dev.installed
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(PYTEST_OPTIONS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage json --quiet -o .coverage.json
	$(BIN)/coverage report
	@$(BIN)/python -c "import json; share = json.load(open('.coverage.json'))['totals']['percent_branches_covered']; print(f'{share:.1f}% of branches'); exit(share < 90)"

benchmarks: .venv/dev.installed
	$(BIN)/python -m benchmarks $(NAMES)

lint: .venv/dev.installed .venv-slither/installed node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m fedledger_deploy.contracts.build --check
	npm run --silent lint
	CI=true PATH="$(CURDIR)/.venv-slither/bin:$$PATH" slither .

# Rebuilds the ABI and bytecode that ship in the package.
contracts: .venv/dev.installed node_modules
	$(BIN)/python -m fedledger_deploy.contracts.build

# Pins the dependencies again, after a change to pyproject.toml. Needs uv.
COMPILE := uv pip compile --quiet --universal --python-version $(VERSION) --no-header --no-annotate
pins:
	$(COMPILE) pyproject.toml --all-extras --group dev --no-emit-package python-ldap -o requirements/dev.txt
	$(COMPILE) pyproject.toml --constraints requirements/dev.txt -o requirements/base.txt
	echo python-ldap | $(COMPILE) - --constraints requirements/dev.txt -o requirements/ldap.txt
	echo slither-analyzer | $(COMPILE) - -o requirements/slither.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements/%.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --requirement $< --editable .
	touch $@

.venv-slither/installed: requirements/slither.txt
	$(PYTHON) -m venv .venv-slither
	.venv-slither/bin/python -m pip install --quiet --no-deps --requirement $<
	touch $@

node_modules: package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund
	touch $@
