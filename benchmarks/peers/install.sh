#!/usr/bin/env bash
# bash benchmarks/peers/install.sh FOLDER: AudioCraft 1.3.0, transformers and Piper, unedited, in an environment of their own.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "$1"
cd "$1"
pip=(bin/python -m pip --quiet --disable-pip-version-check)
"${pip[@]}" install --constraint "$here/../../constraints.txt" wheel torch transformers numpy av einops flashy \
  hydra-core hydra_colorlog julius num2words sentencepiece torchmetrics soundfile tensorboard protobuf spacy librosa \
  piper-tts==1.8.0
# Their own pins would replace torch.
"${pip[@]}" install --no-deps torchaudio encodec
# Only the source archive has AudioCraft's config folder.
"${pip[@]}" download --no-deps --no-build-isolation --no-binary :all: audiocraft==1.3.0
mkdir -p audiocraft
tar -xf audiocraft-1.3.0.tar.gz -C audiocraft --strip-components 1
site=$(bin/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
echo "$PWD/audiocraft" > "$site/audiocraft.pth"
# torchaudio's compiled parts do not load beside a CPU torch, and AudioCraft's training does not call them.
bin/python -c "import torchaudio" 2>/dev/null || find "$site/torchaudio" -name '*.so' -delete
# AudioCraft imports xformers but attends with torch's own kernel, so this stand-in keeps its fast path.
mkdir -p "$site/xformers"
touch "$site/xformers/__init__.py"
cat > "$site/xformers/ops.py" <<'END'
from torch import unbind

memory_efficient_attention = None


class LowerTriangularMask:
    pass
END
# Its melody models take the drums and bass out with Demucs, whose weights are not on the hub. This leaves them in.
mkdir -p "$site/demucs"
touch "$site/demucs/__init__.py"
echo "def convert_audio(wav, *formats): return wav" > "$site/demucs/audio.py"
echo "def apply_model(model, wav, device): return wav[:, None].repeat(1, 2, 1, 1) / 2" > "$site/demucs/apply.py"
cat > "$site/demucs/pretrained.py" <<'END'
import torch


def get_model(name):
    model = torch.nn.Module()
    model.sources, model.samplerate, model.audio_channels = ["vocals", "other"], 32000, 1
    return model
END
touch .ready
