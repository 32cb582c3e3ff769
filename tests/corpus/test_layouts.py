import gzip
import json
from collections import Counter
from pathlib import Path

import pytest
import soundfile
from helpers import corpus_at, reasons, texts, tone, wav_bytes, write_tar

from audiotrain.text.captions import caption
from audiotrain.utils.errors import UserError


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def splits(corpus):
    return {Path(clip.path).name: clip.split for clip in corpus.clips}


@pytest.mark.parametrize(
    ("name", "layout", "clips", "dropped"),
    [
        ("layouts/audiocraft", "audiocraft", 2, {}),
        ("layouts/audiocraft/egs/example", "audiocraft", 2, {}),
        ("layouts/commonvoice-artie", "commonvoice", 1, {"missing": 1711}),
        ("layouts/coqui-ljspeech", "table", 8, {}),
        ("layouts/coqui-ljspeech/metadata_mp3.csv", "table", 8, {}),
        ("layouts/coqui-ljspeech/metadata_flac.csv", "table", 8, {}),
        ("layouts/kaldi-audiomate", "kaldi", 4, {"manifest mismatch": 1}),
        ("layouts/kaldi-lhotse-pipes", "kaldi", 0, {"shell command": 38}),
        ("layouts/lhotse", "lhotse", 5, {"shell command": 38}),
        ("layouts/lhotse/test/fixtures/libri/cuts_no_feats.json", "lhotse", 1, {}),
        ("layouts/lhotse/test/fixtures/libri/cuts_no_recording.json", "lhotse", 0, {"bad row": 1}),
        ("layouts/ljspeech-full-metadata", "table", 0, {"missing": 13100}),
        ("asterisk-en", "table", 540, {}),
        ("fsdd", "table", 3000, {}),
    ],
)
def test_real_corpora_are_recognised(data, name, layout, clips, dropped):
    corpus = corpus_at(data / name)
    assert (corpus.layout, len(corpus.clips)) == (layout, clips)
    assert Counter(problem.reason for problem in corpus.problems if problem.dropped) == dropped


def test_audiocrafts_sidecars_give_captions_and_labels(data):
    clip = corpus_at(data / "layouts/audiocraft").clips[0]
    assert caption(clip.text, clip.tags).startswith(
        "A cool song from Voyager, electronic, Mix, uplifting, motivational"
    )
    assert clip.label("artist") == "Voyager I"


def test_missing_partial_and_broken_sidecars_are_named_and_their_clips_kept():
    for name in "abcd":
        tone(f"project/dataset/{name}.wav")
    write("project/dataset/a.json", '{"description": "Fine.", "bpm": 99.7, "key": null, "moods": []}')
    write("project/dataset/b.json", '{"genre": "folk", "bpm": "120", "instrument": ["flute", "harp"]}')
    write("project/dataset/c.json", '{"description": ')
    Path("project/egs").mkdir()
    lines = "".join(json.dumps({"path": f"dataset/{name}.wav", "weight": 2}) + "\n" for name in "abcd")
    Path("project/egs/data.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    corpus = corpus_at("project/egs")
    assert [caption(c.text, c.tags) for c in corpus.clips] == ["Fine, 100 bpm", "folk, flute, harp, 120 bpm", "", ""]
    assert corpus.clips[0].weight == 2
    assert reasons(corpus, dropped=False) == {
        "b.json": "no description",
        "c.json": "bad sidecar",
        "d.json": "no sidecar",
        "c.wav": "no caption",
        "d.wav": "no caption",
    }


def test_captions_beside_audio_are_found_under_every_usual_name():
    pairs = {"a.wav": "a.txt", "b.wav": "b.wav.txt", "c.flac": "c.lab", "d.v1.2.wav": "d.v1.2.txt", "E.WAV": "E.TXT"}
    for audio, text in pairs.items():
        tone(f"set/deep/{audio}")
        write(f"set/deep/{text}", f"of\n{audio}\n")
    write("set/deep/._a.wav", "macOS leaves these")
    write("set/__MACOSX/a.wav", "and these")
    Path("set/deep/loop").symlink_to(Path("set").absolute())
    corpus = corpus_at("set")
    assert texts(corpus) == {audio: f"of {audio}" for audio in pairs}
    assert corpus.problems == []


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.mp3", "a.wav"])
def test_embedded_tags_are_read_and_a_sidecar_overrides_them(name):
    Path("set").mkdir()
    with soundfile.SoundFile(f"set/{name}", "w", 8000, 1) as file:
        file.artist, file.genre = "Ana", "Folk"
        file.write(soundfile.read(tone("other/x.wav"))[0])
    assert corpus_at("set").clips[0].tags == {"artist": "Ana", "genre": "Folk"}
    write("set/a.json", '{"Genre": "jazz"}')
    assert corpus_at("set").clips[0].tags == {"artist": "Ana", "genre": "jazz"}


def test_an_audiofolders_own_splits_are_kept():
    for folder in ("train", "validation", "test"):
        tone(f"set/{folder}/{folder}.wav")
        write(f"set/{folder}/metadata.csv", f"file_name,sentence\n{folder}.wav,words\n")
    expected = {"train.wav": "train", "validation.wav": "valid", "test.wav": "test"}
    assert splits(corpus_at("set")) == splits(corpus_at("set", layout="folder")) == expected


def test_kaldi_files_in_different_orders_are_joined_by_id_and_orphans_listed():
    tone("audio/r1.wav", 4)
    tone("audio/r2.wav", 4)
    write("data/train/wav.scp", "r2 audio/r2.wav\nr1\taudio/r1.wav\nr3 touch ran |\n")
    write("data/train/segments", "u3 r2 1,5 -1\nu1 r1 0 1\nu2 r1 1 3\nu4 r9 0 1\nu5 r3 0 1\n")
    write("data/train/text", "u2 two\nu9 nine\nu3 three\nu1 one\n")
    write("data/train/utt2spk", "u1 ana\nu3 cy\nu2 bo\n")
    corpus = corpus_at("data")
    found = [(Path(c.path).stem, c.start, c.duration, c.text, c.speaker) for c in corpus.clips]
    assert found == [("r1", 0, 1, "one", "ana"), ("r1", 1, 2, "two", "bo"), ("r2", 1.5, 2.5, "three", "cy")]
    assert reasons(corpus) == {"segments": "orphan", "text": "orphan", "wav.scp": "shell command"}
    assert not Path("ran").exists()


def test_libritts_gives_normalised_text_speakers_and_splits():
    for stem in ("train-clean-100/19/198/19_198_000000_000001", "dev-other/84/12/84_12_000001_000000"):
        tone(f"LibriTTS/{stem}.wav")
        write(f"LibriTTS/{stem}.original.txt", "No. 1")
        write(f"LibriTTS/{stem}.normalized.txt", "Number one")
    found = [(clip.speaker, clip.text, clip.split) for clip in corpus_at("LibriTTS").clips]
    assert found == [("84", "Number one", "valid"), ("19", "Number one", "train")]


def test_vctks_two_microphones_are_one_utterance():
    for name in ("p225/p225_001_mic1", "p225/p225_001_mic2", "p226/p226_001_mic2"):
        tone(f"VCTK/wav48_silence_trimmed/{name}.flac")
        write(f"VCTK/txt/{name[:-5]}.txt", "Call Stella.\n")
    corpus = corpus_at("VCTK")
    assert texts(corpus) == {"p225_001_mic1.flac": "Call Stella.", "p226_001_mic2.flac": "Call Stella."}
    assert (corpus.layout, corpus.clips[1].speaker) == ("vctk", "p226")


def test_common_voice_keeps_its_splits_and_its_quotes_and_does_not_repeat_validated():
    rows = {name: f'"{name}"\t{name}.mp3\tid{name}\n' for name in ("train", "dev", "test")}
    for name, row in {**rows, "validated": "".join(rows.values())}.items():
        write(f"cv/{name}.tsv", "sentence\tpath\tclient_id\n" + row)
    for name in rows:
        tone(f"cv/clips/{name}.mp3")
    found = [(clip.text, clip.speaker, clip.split) for clip in corpus_at("cv").clips]
    assert found == [('"dev"', "iddev", "valid"), ('"test"', "idtest", "test"), ('"train"', "idtrain", "train")]


def test_a_lhotse_supervision_starts_from_its_cut():
    tone("set/a.wav", 6)
    recording = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
    supervision = {"recording_id": "r", "start": 0.5, "duration": 1, "text": "hello", "speaker": "ana"}
    cut = {"start": 3, "duration": 2, "recording": recording, "supervisions": [supervision]}
    Path("set/x_cuts_train.jsonl.gz").write_bytes(gzip.compress(json.dumps(cut).encode()))
    assert [(c.start, c.duration, c.text) for c in corpus_at("set").clips] == [(3.5, 1, "hello")]
    write("set/recordings.jsonl", json.dumps(recording))
    write("set/supervisions.jsonl", json.dumps(supervision))
    assert [(c.start, c.duration, c.text) for c in corpus_at("set/recordings.jsonl").clips] == [(0.5, 1, "hello")]


def test_lhotse_manifests_named_in_capitals_keep_their_splits():
    for name in ("XL", "DEV", "TEST"):
        tone(f"set/{name}.wav")
        recording = {"sources": [{"type": "file", "source": f"{name}.wav"}]}
        write(f"set/gigaspeech_cuts_{name}.jsonl", json.dumps({"recording": recording}))
    assert splits(corpus_at("set")) == {"XL.wav": "train", "DEV.wav": "valid", "TEST.wav": "test"}
    assert set(splits(corpus_at("set", guess_splits=False)).values()) == {"train"}


def test_the_first_releases_rules_give_the_clips_that_it_read():
    for name in ("a.wav", "b.wav", ".38 Live/c.wav"):
        tone(f"set/{name}", 2)
    write("set/a.txt", "La la")
    write("set/a.caption.txt", "A harp")
    write("set/b.json", '{"start": 1, "artist": "Nan", "script": "Words"}')

    def clips(**options):
        return [(Path(c.path).name, c.text, c.start, c.label("artist")) for c in corpus_at("set", **options).clips]

    assert clips() == [("c.wav", "", 0, ""), ("a.wav", "A harp", 0, ""), ("b.wav", "Words", 1, "Nan")]
    assert clips(first_release=True) == [("a.wav", "La la", 0, ""), ("b.wav", "", 0, "")]


def test_the_first_releases_rules_can_be_tried_on_a_shard():
    write_tar("0.tar", {"a.wav": wav_bytes(0)})
    assert len(corpus_at("0.tar", first_release=True).clips) == 1


def test_a_song_named_like_a_manifest_is_still_a_song():
    tone("set/deep_cuts.wav")
    write("set/deep_cuts.json", '{"description": "a song"}')
    assert texts(corpus_at("set")) == {"deep_cuts.wav": "a song"}


def test_audio_that_no_table_lists_is_mentioned_and_the_layout_can_be_overridden():
    tone("set/a.wav")
    tone("set/b.wav")
    write("set/metadata.csv", "file_name,text\na.wav,x\n")
    assert "b.wav" in corpus_at("set").notes[0]
    assert len(corpus_at("set", layout="folder").clips) == 2
    with pytest.raises(UserError, match="nothing in the kaldi layout"):
        corpus_at("set", layout="kaldi")
