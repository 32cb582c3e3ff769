"""Write a part of the base voice into the package.

python egs/base_voice/install.py aligner CORPUS
python egs/base_voice/install.py model RUN
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from teachers import PIPER_VOICES
from torch import nn

from audiotrain.checkpoints.loading import open_model
from audiotrain.checkpoints.native import to_native
from audiotrain.corpus.load import load_corpus
from audiotrain.labelling.alignments import BASE_ALIGNER, train_base_aligner
from audiotrain.models.pace import ANYONE
from audiotrain.training.base_voice import FOLDER
from audiotrain.utils.cache_store import cache_folder


def install_aligner(corpus: Path) -> None:
    clips = list(load_corpus({"train": [str(corpus)]}, cache_folder()).clips)
    train_base_aligner(clips, [clip.text for clip in clips]).save(BASE_ALIGNER)


@torch.no_grad()
def install_model(run: Path) -> None:
    """The base has no speakers. It speaks as the mean of those that were made from the Piper voices."""
    model = open_model(run, checkpoint="last")
    conditioner = model.conditioner
    natural = [row for row, speaker in enumerate(model.speakers) if speaker.startswith(tuple(PIPER_VOICES))]
    conditioner.text.convolutions.norm.bias += conditioner.tables[0].weight[natural].mean(0)
    conditioner.labels.clear()
    conditioner.tables = nn.ModuleList()
    model.speaking = replace(model.speaking, paces={ANYONE: model.speaking.paces[ANYONE]})
    model.origin = {}
    to_native(model, FOLDER)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["aligner", "model"])
    parser.add_argument("source", type=Path)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    {"aligner": install_aligner, "model": install_model}[arguments.part](arguments.source)
