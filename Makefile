PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/dev
	$(BIN)/python train.py

test: .venv/dev
	$(BIN)/pytest -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench
	$(if $(PHOTOS),,$(error Name a folder of JPEG photos of about 1024 px: make bench PHOTOS=DIR))
	$(BIN)/python -m benchmarks --photos "$(PHOTOS)" $(ONLY)

.venv/dev .venv/bench: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[$(@F)]"
	touch $@
