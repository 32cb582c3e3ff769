#!/usr/bin/env bash
# From a folder of songs to a LoRA of MusicGen, samples and exports. DATA is your own folder.
source "$(dirname "$0")/../stages.sh"

if begin 1 "check the songs"; then
  "$PYTHON" -m audiotrain check "$data"
fi
if begin 2 "train the LoRA"; then
  "$PYTHON" -m audiotrain solver=musicgen "dset=$data" "run_dir=$run" init_from=facebook/musicgen-small \
    lora.rank=16 transformer_lm.checkpointing=true ${overrides[@]+"${overrides[@]}"}
fi
if begin 3 "make samples"; then
  "$PYTHON" -m audiotrain generate "$run" --text-file "${PROMPTS:-$here/prompts.txt}" --out "$run/prompted" --seed 0
fi
if begin 4 "evaluate and report"; then
  "$PYTHON" -m audiotrain evaluate "$run" --limit 32 ${SCORER:+--scorer "$SCORER"}
  "$PYTHON" -m audiotrain report "$run"
fi
if begin 5 "export"; then
  [ -e "$run/adapter" ] || "$PYTHON" -m audiotrain export "$run" "$run/adapter" --adapter
  [ -e "$run/transformers" ] || "$PYTHON" -m audiotrain export "$run" "$run/transformers" --format transformers
fi
