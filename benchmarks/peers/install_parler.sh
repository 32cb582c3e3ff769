#!/usr/bin/env bash
# bash benchmarks/peers/install_parler.sh FOLDER: Parler-TTS 0.2.3, unedited, with the transformers that it pins.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "$1"
cd "$1"
pip=(bin/python -m pip --quiet --disable-pip-version-check)
"${pip[@]}" install "$(grep '^torch==' "$here/../../constraints.txt")" transformers==4.46.1 sentencepiece protobuf einops argbind
"${pip[@]}" install --no-deps parler-tts==0.2.3 descript-audio-codec
# DAC's layers use nothing of audiotools but a base class, and its own pins would replace torch.
site=$(bin/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
mkdir -p "$site/audiotools"
echo "from audiotools import ml; AudioSignal = STFTParams = None" > "$site/audiotools/__init__.py"
cat > "$site/audiotools/ml.py" <<'END'
import torch

Accelerator = None


class BaseModel(torch.nn.Module):
    INTERN = []
    EXTERN = []
END
touch .ready
