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
if begin 6 "judge a minute of music"; then
  "$PYTHON" "$here/judge_long.py" "$run" "$run/clips"
fi
shorter=("$PYTHON" -m audiotrain --config-dir "$here/conf" solver=folk optim.steps=1500 conditioners.beat.use=false)
shorter+=(${overrides[@]+"${overrides[@]}"})
if begin 7 "train and judge a stereo model"; then
  "$PYTHON" "$here/pan.py" "$run/clips" "$run/panned"
  "${shorter[@]}" channels=2 "dset=$run/panned" "run_dir=$run/stereo"
  "$PYTHON" "$here/judge_stereo.py" "$run/stereo" "$run/panned"
fi
if begin 8 "train and judge a melody model"; then
  "${shorter[@]}" conditioners.melody.use=true "dset=$run/clips" "run_dir=$run/melody"
  "$PYTHON" "$here/judge_melody.py" "$run/melody" "$run/clips"
fi
if begin 9 "train a masked model"; then
  "$PYTHON" -m audiotrain --config-dir "$here/conf" solver=folk_masked "dset=$run/clips" "run_dir=$run/masked" \
    ${overrides[@]+"${overrides[@]}"}
fi
if begin 10 "judge its in-painting and its speed"; then
  "$PYTHON" "$here/judge_inpainting.py" "$run/masked" "$run" "$run/clips"
fi
