import subprocess
import sys
from pathlib import Path

import numpy as np
import pyloudnorm
import pysubs2
import pytest
import soundfile
from helpers import ROOT, finish, launch, wait_for

import audiotrain
from audiotrain import audio
from audiotrain.audio.writing import levelled
from audiotrain.text import documents
from audiotrain.text.documents import split_document

BOOK = """---
title: Not read
---
# The *first* chapter

Dr. Smith met J. R. Jones at 5 p.m. on Monday. He said "Go!" It was
[far](https://example.com/x) & <b>wet</b>.[^1]

![a picture](a.png)

- one `item`
- [x] \x1b[32manother\x1b[0m

```
not = read
```

* * *

Is 1 < 2?
"""


def test_markdown_is_read_as_its_words_with_pauses_for_its_parts():
    assert list(split_document(BOOK, "en", is_markdown=True)) == [
        ("The first chapter", 0),
        ("Dr. Smith met J. R. Jones at 5 p.m. on Monday.", documents.PARAGRAPH_PAUSE),
        ('He said "Go!"', documents.SENTENCE_PAUSE),
        ("It was far & wet.", documents.SENTENCE_PAUSE),
        ("one item", documents.PARAGRAPH_PAUSE),
        ("another", documents.ITEM_PAUSE),
        ("Is 1 < 2?", documents.SECTION_PAUSE),
    ]


@pytest.mark.parametrize("parting", ["\n", "\n\n", "\n \n\n"])
def test_plain_text_keeps_its_marks_and_joins_wrapped_lines(parting):
    text = f"    1 * 2 is <two>, as\nyou know.{parting}    So it is."
    assert list(split_document(text, "en", is_markdown=False)) == [
        ("1 * 2 is <two>, as you know.", 0),
        ("So it is.", documents.PARAGRAPH_PAUSE),
    ]


def test_a_text_with_no_full_stop_is_still_cut():
    lengths = [len(text) for text, _ in split_document("word " * 5000, "en", is_markdown=False)]
    assert max(lengths) <= documents.MAX_SENTENCE
    assert sum(lengths) + len(lengths) == 25000


@pytest.mark.parametrize("gain", [0.2, 1])
def test_a_sentence_with_sharp_peaks_still_reaches_its_loudness(gain):
    sound = 0.05 * np.sin(np.arange(32000) / 10).astype(np.float32)
    sound[9000] = 1
    even = levelled(gain * sound, 32000, -16)
    assert pyloudnorm.Meter(32000).integrated_loudness(even) == pytest.approx(-16, abs=0.5)
    assert np.abs(even).max() < 0.9


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
def test_subtitles_have_the_true_times_of_evenly_loud_sentences(cli, small_voice, suffix):
    Path("book.md").write_text(BOOK.replace("\n", "\r\n"), encoding="utf-16", newline="")
    cli("generate", small_voice, "--document", "book.md", "--out", "book.flac", "--subtitles", f"book.{suffix}")
    sound = audio.read("book.flac", 32000)
    cues = pysubs2.load(f"book.{suffix}")
    passages = list(split_document(BOOK, "en", is_markdown=True))
    previous_end = 0
    for cue, (text, pause) in zip(cues, passages, strict=True):
        assert cue.plaintext.replace("\n", " ").replace("&amp;", "&").replace("&lt;", "<") == text
        assert cue.start - previous_end == pytest.approx(1000 * pause, abs=1)
        assert not sound[32 * (previous_end + 1) : 32 * max(cue.start - 1, 0)].any()
        spoken = np.resize(sound[32 * cue.start : 32 * cue.end], max(32 * cue.duration, 16000))
        assert pyloudnorm.Meter(32000).integrated_loudness(spoken) == pytest.approx(-16, abs=1.5)
        previous_end = cue.end
    assert previous_end == pytest.approx(len(sound) / 32, abs=1)


@pytest.mark.parametrize("options", [(), ("--format", "mp3")])
def test_a_pipe_carries_text_in_and_only_audio_out(small_voice, options):
    command = [sys.executable, "-m", "audiotrain", "generate", small_voice, "--document", "-", "--out", "-", *options]
    done = subprocess.run(command, input=b"Hello there\n", capture_output=True, check=True)
    Path("piped").write_bytes(done.stdout)
    assert done.stdout.startswith(b"ID3" if options else b"RIFF")
    expected = audiotrain.load(small_voice).generate("Hello there")
    assert len(audio.read("piped", 32000)) == pytest.approx(len(expected), abs=2400 if options else 0)


def test_music_goes_to_a_pipe_too(capfdbinary):
    from audiotrain.commands.main import main

    assert main(["generate", str(ROOT / "tests/stored/format_2/export"), "--duration", "1.5", "--out", "-"]) == 0
    Path("piped.wav").write_bytes(capfdbinary.readouterr().out)
    assert soundfile.read("piped.wav")[0].shape == (12000, 2)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("***", (), "nothing to say"),
        ("你好。\n\n再见。", ("--subtitles", "a.srt"), "none of the text"),
        ("%PDF-1.7", (), "is a PDF"),
        ("Hello.", ("--subtitles", "a.txt"), ".srt or .vtt"),
        ("Hello.", ("--subtitles", "notes.srt"), "--overwrite"),
        ("Hello.", ("--speaker", "cy", "--subtitles", "a.srt"), "cy"),
        ("Hello.", ("--duration", 1), "--duration"),
    ],
)
def test_a_document_that_cannot_be_read_leaves_no_file(cli, small_voice, content, options, message):
    Path("book.txt").write_text(content)
    Path("notes.srt").write_text("my own")
    assert message in cli("generate", small_voice, "--document", "book.txt", "--out", "a.mp3", *options, code=2)
    assert sorted(path.name for path in Path().iterdir()) == ["book.txt", "notes.srt"]


def test_sigterm_leaves_no_half_of_a_book(small_voice):
    Path("book.txt").write_text("Hello there. " * 10_000)
    process = launch("generate", small_voice, "--document", "book.txt", "--out", "a.mp3", "--subtitles", "a.srt")
    wait_for(lambda: any(path.stat().st_size for path in Path().glob(".*.partial")), process)
    process.terminate()
    finish(process, 130)
    assert [path.name for path in Path().iterdir()] == ["book.txt"]


def test_a_music_model_reads_no_document(cli, trained):
    Path("book.txt").write_text("Hello.")
    assert "makes music" in cli("generate", trained, "--document", "book.txt", "--out", "a.mp3", code=2)


def test_takes_of_music_are_batched_only_with_their_like_and_keep_their_seeds(trained):
    model = audiotrain.load(trained)
    takes = [model.take(text, duration=1.5, seed=seed) for seed, text in enumerate(["flute", "piano"])]
    assert takes[0].batch_key == takes[1].batch_key != model.take("flute", duration=2).batch_key
    together = list(model.perform(takes))
    for seed, take in enumerate(takes):
        alone = np.concatenate(list(model.play(model.take(take.text, duration=1.5, seed=seed))))
        np.testing.assert_allclose(np.concatenate([sound for row, sound in together if row is take]), alone, atol=1e-5)


def test_a_long_first_sentence_is_heard_before_it_is_whole_and_has_no_seam(small_voice):
    voice = audiotrain.load(small_voice)
    text = "Please enter the number of the conference that you wish to join, and then wait for the tone to end" * 2
    chunks = list(voice.play(voice.take(text)))
    streamed, whole = np.concatenate(chunks), voice.generate(text)
    assert len(chunks[0]) <= voice.window * voice.codec.hop < len(whole) / 2
    assert len(streamed) == len(whole)
    assert np.array_equal(streamed[-len(chunks[-1]) + 320 :], whole[-len(chunks[-1]) + 320 :])
