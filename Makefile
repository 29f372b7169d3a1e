PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench proto

demo: $(VENV)/.installed
	$(BIN)/oarlock demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks.run

# The generator has an environment of its own: its version sets the oldest protobuf that users need.
proto: .venv-proto/.installed
	PATH="$(CURDIR)/.venv-proto/bin:$$PATH" python -m grpc_tools.protoc -I. \
		--python_out=. --mypy_out=quiet:. oarlock/proto/*.proto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@

.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install -q grpcio-tools==1.71.2 mypy-protobuf==3.6.0
	touch $@
