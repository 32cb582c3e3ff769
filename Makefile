PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

OUT ?= bench.json
DATA ?= $(or $(AUDIOTRAIN_TEST_DATA),../shared/data)/music
VOICE ?= $(or $(AUDIOTRAIN_TEST_DATA),../shared/data)/asterisk-en

.PHONY: demo test test-peers lint bench test-gpu bench-gpu

demo: .venv/.installed
	$(BIN)/python -m audiotrain solver=musicgen/mini dset=demo
	$(BIN)/python -m audiotrain generate runs/musicgen-mini-demo --text "flute, D major, 120 bpm" --seed 0 --out demo.wav

test: .venv/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal

# Exports, in AudioCraft's and Parler-TTS's own packages.
test-peers: .venv/.ready .venv-peers/.ready .venv-parler/.ready
	$(BIN)/python -m pytest tests/formats/test_in_their_packages.py tests/config/test_audiocraft_folder.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is a folder of real songs, and VOICE one of transcribed English speech.
bench: .venv/.ready .venv-peers/.ready
	$(BIN)/python benchmarks/peers/bench.py --out "$(OUT)" --data "$(DATA)" --voice "$(VOICE)" $(ARGS)

# These two install nothing: they use the active environment, with its CUDA build of torch, or else .venv.
GPU_PYTHON = $(if $(VIRTUAL_ENV)$(CONDA_PREFIX),$(PYTHON),$(firstword $(wildcard $(BIN)/python) $(PYTHON)))

test-gpu:
	PYTHONPATH="$(CURDIR)" $(GPU_PYTHON) -m pytest -m gpu tests/gpu

bench-gpu:
	PYTHONPATH="$(CURDIR)" $(GPU_PYTHON) benchmarks/gpu.py "$(OUT)"

.venv-parler/.ready: benchmarks/peers/install_parler.sh
	PYTHON=$(PYTHON) bash benchmarks/peers/install_parler.sh .venv-parler

.venv-peers/.ready: benchmarks/peers/install.sh
	PYTHON=$(PYTHON) bash benchmarks/peers/install.sh .venv-peers

.venv/.installed: pyproject.toml constraints.txt
	@echo "Installing into .venv, which takes some minutes and a few gigabytes."
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# The tests cover every extra. Resemblyzer requires a package that needs a compiler, and is not used.
.venv/.ready: .venv/.installed
	$(INSTALL) --editable ".[dev,encodec,music,parquet,phonemes,serve,sweeps,voice]"
	$(INSTALL) --no-deps resemblyzer
	touch $@
