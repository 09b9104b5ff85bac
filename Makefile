PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
LOCKS := constraints/cu130.txt constraints/smrun.txt constraints/dev.txt

.PHONY: setup demo lock docs lint test test-full bench

setup: $(READY)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep -o '^uv==[^ ]*' constraints/smrun.txt)

$(READY): $(LOCKS) pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(addprefix -r ,$(LOCKS)) -e .
	cp constraints/cu130.txt $(VENV)/smrun-lock.txt
	touch $@

DEMO ?= build/demo
demo: $(READY)
	rm -rf build/demo
	$(BIN)/smrun run examples/trainer_lora/train.py --hosts 2 --channel train=examples/data --output $(DEMO)
	$(BIN)/python examples/trainer_lora/generate.py $(DEMO)/model

# Keeps the versions that still fit. `make lock UPGRADE=--upgrade` takes the newest.
COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
	--custom-compile-command 'make lock' $(UPGRADE)
lock: | $(BIN)/uv
	$(COMPILE) --generate-hashes constraints/cu130.in -o constraints/cu130.txt
	$(COMPILE) --generate-hashes constraints/cu128.in -o constraints/cu128.txt
	$(COMPILE) --generate-hashes pyproject.toml -c constraints/cu130.txt -o constraints/smrun.txt
	$(COMPILE) constraints/dev.in -c constraints/cu130.txt -c constraints/smrun.txt -o constraints/dev.txt

docs: $(READY)
	$(BIN)/python tools/gendocs.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/gendocs.py --check

# Without a Docker engine, the tests that need the image are skipped and say so.
FOR_DOCKER_TESTS = $(if $(shell docker info > /dev/null 2>&1 && echo yes),$(MAKE) image test-envs)

test: $(READY)
	$(FOR_DOCKER_TESTS)
	$(BIN)/pytest -m 'not full'

test-full: $(READY)
	$(FOR_DOCKER_TESTS)
	$(BIN)/pytest

# `make bench ONLY="start relay"` runs some.
bench: $(READY) image
	$(BIN)/python -m benchmarks $(ONLY)

include image.mk
