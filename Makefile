PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when first imported, which spares the install the many that never are.
unexport PYTHONDONTWRITEBYTECODE
INSTALLED := .venv/installed

.PHONY: install demo test quick test-gpu acceptance lint docs format benchmark

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/vidlang demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

quick: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m 'not slow and not acceptance'

test-gpu: $(INSTALLED)
	$(BIN)/pytest -q -m gpu

acceptance: $(INSTALLED)
	$(BIN)/pytest -q -m acceptance

lint: $(INSTALLED) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks cpu
	$(BIN)/python -m benchmarks host
