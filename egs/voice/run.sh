#!/usr/bin/env bash
# A voice from a folder of transcribed recordings, on a CPU, judged on sentences that it has never seen.
source "$(dirname "$0")/../stages.sh"

if begin 1 "check the recordings"; then
  "$PYTHON" -m audiotrain check "$data" solver=tts/voice
fi
if begin 2 "train"; then
  "$PYTHON" -m audiotrain solver=tts/voice "dset=$data" "run_dir=$run" ${overrides[@]+"${overrides[@]}"}
fi
if begin 3 "evaluate on new sentences"; then
  "$PYTHON" -m audiotrain evaluate "$run" --text-file "${SENTENCES:-$here/test.txt}" --asr "${ASR:-openai/whisper-base}"
fi
if begin 4 "export, and speak the sentences"; then
  [ -e "$run/export/config.json" ] || "$PYTHON" -m audiotrain export "$run" "$run/export"
  "$PYTHON" -m audiotrain generate "$run/export" --text-file "${SENTENCES:-$here/test.txt}" --out "$run/sentences"
fi
