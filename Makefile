PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
LOCKS := constraints/cu130.txt constraints/smrun.txt constraints/dev.txt

.PHONY: setup lock lint test test-full

setup: $(READY)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep -o '^uv==[^ ]*' constraints/smrun.txt)

$(READY): $(LOCKS) pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(addprefix -r ,$(LOCKS)) -e .
	cp constraints/cu130.txt $(VENV)/smrun-lock.txt
	touch $@

# Keeps the versions that still fit. `make lock UPGRADE=--upgrade` takes the newest.
COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
	--custom-compile-command 'make lock' $(UPGRADE)
lock: | $(BIN)/uv
	$(COMPILE) --generate-hashes constraints/cu130.in -o constraints/cu130.txt
	$(COMPILE) --generate-hashes constraints/cu128.in -o constraints/cu128.txt
	$(COMPILE) --generate-hashes pyproject.toml -c constraints/cu130.txt -o constraints/smrun.txt
	$(COMPILE) constraints/dev.in -c constraints/cu130.txt -c constraints/smrun.txt -o constraints/dev.txt

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(READY)
	$(BIN)/pytest -m 'not full'

test-full: $(READY)
	$(BIN)/pytest

-include image.mk
