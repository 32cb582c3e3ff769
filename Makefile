PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

OUT ?= bench.json
DATA ?= $(or $(AUDIOTRAIN_TEST_DATA),../shared/data)/music
VOICE ?= $(or $(AUDIOTRAIN_TEST_DATA),../shared/data)/asterisk-en

# For test-versions. Each Python is a path, or a version that uv finds or downloads.
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.15
# The newest Python for which every extra has wheels. praat-parselmouth has none for 3.15.
EXTRAS_PYTHON ?= 3.14
VERSIONS ?= .venv-versions
EXTRAS := encodec,music,parquet,phonemes,serve,sweeps,voice

.PHONY: demo test test-slow test-peers test-versions test-lowest test-newest lint bench test-gpu bench-gpu

demo: .venv/.installed
	$(BIN)/python -m audiotrain solver=musicgen/mini dset=demo
	$(BIN)/python -m audiotrain generate runs/musicgen-mini-demo --text "flute, D major, 120 bpm" --seed 0 --out demo.wav

test: .venv/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow and not gpu"

# Several ranks, kills, the browser, Whisper, real recordings, the notebooks and the recipes.
test-slow: .venv/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# Exports, in AudioCraft's and Parler-TTS's own packages.
test-peers: .venv/.ready .venv-peers/.ready .venv-parler/.ready
	$(BIN)/python -m pytest tests/checkpoints/test_in_their_packages.py tests/config/test_audiocraft_folder.py

# Both ends of every range in pyproject.toml, each in an environment of its own, without constraints.txt.
test-versions: test-lowest test-newest

test-lowest: $(VERSIONS)/uv/bin/uv
	$(call check_versions,lowest-on-oldest-python,$(OLDEST_PYTHON),lowest-direct,$(EXTRAS))
	$(call check_versions,lowest-on-newest-python,$(EXTRAS_PYTHON),lowest-direct,$(EXTRAS))

test-newest: $(VERSIONS)/uv/bin/uv
	$(call check_versions,newest-on-oldest-python,$(OLDEST_PYTHON),highest,$(EXTRAS))
	$(call check_versions,newest-on-newest-python,$(EXTRAS_PYTHON),highest,$(EXTRAS))
	$(call check_versions,newest-without-extras,$(NEWEST_PYTHON),highest,)

# Its arguments are the environment's name, its Python, the end of the ranges, and the extras.
# Nothing is compiled, so the lowest version is the lowest with a wheel. The exceptions are pure Python.
define check_versions
	$(VERSIONS)/uv/bin/uv venv --quiet --allow-existing --python "$(2)" "$(VERSIONS)/$(1)"
	$(VERSIONS)/uv/bin/uv pip install --quiet --python "$(VERSIONS)/$(1)" --resolution $(3) --upgrade --exact \
		--only-binary :all: $(addprefix --no-binary ,audiotrain antlr4-python3-runtime dadaptation encodec) \
		--reinstall-package audiotrain ".$(if $(4),[$(4)])"
	"$(VERSIONS)/$(1)/bin/python" -I tests/versions/check.py "$(VOICE)" $(if $(4),--extras)
endef

$(VERSIONS)/uv/bin/uv:
	$(PYTHON) -m venv "$(VERSIONS)/uv"
	"$(VERSIONS)/uv/bin/python" -m pip install --quiet uv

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

# The tests cover every extra.
.venv/.ready: .venv/.installed
	$(INSTALL) --editable ".[dev,$(EXTRAS)]"
	touch $@
