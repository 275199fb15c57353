PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu-check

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

# The table is printed even if a test fails.
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: .venv/dev
	$(BIN)/pytest -q -m cuda; status=$$?; $(BIN)/python -m benchmarks.gpu && exit $$status

.venv/dev .venv/bench: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[$(@F)]"
	touch $@
