PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/python -m audiotrain solver=musicgen/mini dset=demo
	$(BIN)/python -m audiotrain generate runs/musicgen-mini-demo --text "flute, D major, 120 bpm" --seed 0 --out demo.wav

test: .venv/.ready
	$(BIN)/python -m pytest -n 2

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# The tests cover every extra.
.venv/.ready: .venv/.installed
	$(INSTALL) --editable ".[dev,encodec,music,parquet,phonemes]"
	touch $@
