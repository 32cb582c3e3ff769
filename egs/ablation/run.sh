#!/usr/bin/env bash
# The stock model against two changes from ideas.py, each over three seeds, on a CPU. DATA may be demo.
source "$(dirname "$0")/../stages.sh"
export PYTHONPATH="$here${PYTHONPATH:+:$PYTHONPATH}"

if begin 1 "train and compare"; then
  "$PYTHON" -m audiotrain --multirun --config-dir "$here/conf" solver=musicgen/mini "dset=$data" "run_dir=$run" \
    +experiment=baseline,gated,lookahead seed=1,2,3 optim.steps=200 generate.every_steps=0 \
    ${overrides[@]+"${overrides[@]}"}
fi
