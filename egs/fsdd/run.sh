#!/usr/bin/env bash
# Six voices that read digit strings, from the Free Spoken Digit Dataset, on a CPU.
source "$(dirname "$0")/../stages.sh"

if begin 1 "get the recordings"; then
  fetch "${URL:-https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/heads/master.tar.gz}"
fi
if begin 2 "join them into digit strings"; then
  "$PYTHON" "$here/make_strings.py" "$data" "$run/strings"
fi
if begin 3 "train"; then
  "$PYTHON" -m audiotrain --config-dir "$here/conf" solver=fsdd "dset=$run/strings" "run_dir=$run" ${overrides[@]+"${overrides[@]}"}
fi
if begin 4 "evaluate on unseen four-digit strings"; then
  "$PYTHON" -m audiotrain evaluate "$run" --asr openai/whisper-base
fi
