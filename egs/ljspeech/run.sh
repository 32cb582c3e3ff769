#!/usr/bin/env bash
# One English voice from LJSpeech's 24 hours, on a GPU.
source "$(dirname "$0")/../stages.sh"

if begin 1 "get the recordings"; then
  fetch "${URL:-https://data.keithito.com/data/speech/LJSpeech-1.1.tar.bz2}"
fi
if begin 2 "check them"; then
  "$PYTHON" -m audiotrain check "$data" solver=tts
fi
if begin 3 "train"; then
  "$PYTHON" -m audiotrain --config-dir "$here/conf" solver=ljspeech "dset=$data" "run_dir=$run" ${overrides[@]+"${overrides[@]}"}
fi
if begin 4 "evaluate on the validation sentences"; then
  "$PYTHON" -m audiotrain evaluate "$run" --asr "${ASR:-openai/whisper-small}"
fi
if begin 5 "export, and speak a sentence"; then
  [ -e "$run/export/config.json" ] || "$PYTHON" -m audiotrain export "$run" "$run/export"
  "$PYTHON" -m audiotrain generate "$run/export" --text "The press was invented in 1440." --out "$run/sentence.wav"
fi
