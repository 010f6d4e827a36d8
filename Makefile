# `make demo` and `make test` each do all the set-up that they need. It goes into $(VENV) and nowhere else.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
# The oldest ONNX Runtime that emitted files must load in.
OLDEST_RUNTIME = 1.20.1
INSTALL = $(BIN)/python -m pip install --quiet --compile --constraint constraints.txt --editable

.PHONY: demo test lint docs benchmark constraints

demo: $(VENV)/installed
	$(BIN)/calibrant run conf/demo.yaml

test: $(VENV)/installed-dev $(VENV)/oldest-runtime
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHON=$(BIN)/python .ci/typecheck

docs: $(VENV)/installed
	$(BIN)/python -m calibrant.config.manual > docs/configuration.md

# DATA is the folder that docs/benchmarks.md describes. It is needed until the cases are built.
benchmark: $(VENV)/installed
	$(BIN)/python benchmarks/run.py $(if $(DATA),--data "$(DATA)")

# Pins what is installed now. Upgrade in $(VENV) first, and test.
constraints:
	$(BIN)/python -m pip freeze --all --exclude pip --exclude-editable > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev,openvino,dask,s3]'
	touch $@ $(VENV)/installed

# The tests load only the library in this wheel, so any Python's build serves.
$(VENV)/oldest-runtime: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --python-version 3.13 --target $@ onnxruntime==$(OLDEST_RUNTIME)
