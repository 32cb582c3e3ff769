#!/usr/bin/env bash
# Folk tunes in four instruments, six keys and three tempos, on a CPU: does the text steer the music?
source "$(dirname "$0")/../stages.sh"

if begin 1 "get the tunes"; then
  fetch "${URL:-https://github.com/jukedeck/nottingham-dataset/archive/refs/heads/master.tar.gz}"
fi
if begin 2 "render them"; then
  "$PYTHON" "$here/render.py" "$data" "$run/clips" "${CLIPS_OF_EACH:-60}"
fi
if begin 3 "train"; then
  "$PYTHON" -m audiotrain --config-dir "$here/conf" solver=folk "dset=$run/clips" "run_dir=$run" ${overrides[@]+"${overrides[@]}"}
fi
if begin 4 "judge key, tempo and instrument"; then
  "$PYTHON" "$here/judge.py" "$run"
fi
if begin 5 "evaluate and report"; then
  "$PYTHON" -m audiotrain evaluate "$run" --scorer "${SCORER:-openai/whisper-tiny}" --limit 48
  "$PYTHON" -m audiotrain report "$run"
fi
