#!/usr/bin/env bash
# The base voice, from synthetic speech, on a CPU. This replaces the weights in audiotrain/weights/base_voice.
source "$(dirname "$0")/../stages.sh"

if begin 1 "have the teachers speak"; then
  [ -e "$data/metadata.csv" ] || OMP_NUM_THREADS=1 "$PYTHON" "$here/teachers.py" "$data"
fi
if begin 2 "train the aligner"; then
  "$PYTHON" "$here/install.py" aligner "$data"
fi
if begin 3 "train the model"; then
  "$PYTHON" -m audiotrain --config-dir "$here/conf" solver=base_voice "dset=$data" "run_dir=$run" ${overrides[@]+"${overrides[@]}"}
fi
if begin 4 "install the model"; then
  "$PYTHON" "$here/install.py" model "$run"
fi
