# ONNX Runtime and Ray have no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
# The release that the tests run on. Any that pyproject.toml allows will do.
TORCH ?= torch==2.15.0
BIN := .venv/bin
READY := .venv/ready
# Setup compiles no bytecode, so with this set every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow lint parity bench gpu-check

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable . --group dev
	touch $@

demo: setup
	$(BIN)/convert t5 google-t5/t5-small --force
	$(BIN)/tercet generate models/t5-small-onnx "translate English to German: The house is wonderful."

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

parity: setup
	$(BIN)/python -m convert.catalog models/catalog.toml $(if $(MODEL),"$(MODEL)")

bench: setup
	$(BIN)/python -m benchmarks.compare $(if $(CORPUS),--corpus "$(CORPUS)") $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.speech)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.ablation $(if $(CORPUS),--corpus "$(CORPUS)"))
	$(if $(ARGS),,$(BIN)/python -m benchmarks.features $(if $(CORPUS),--corpus "$(CORPUS)"))
	$(if $(ARGS),,$(BIN)/python -m benchmarks.conversion)

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu $(ARGS)
