import csv
import shutil
import time
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pytest
import torch
from helpers import launch, tone, wait_for

import audiotrain
from audiotrain import audio
from audiotrain.labelling import asr, vad
from audiotrain.labelling.embeddings import SpeakerEncoder, cluster_speakers
from audiotrain.metrics.speech import EvaluationASR, error_rates
from audiotrain.utils.errors import UserError

RATE = 16000
ASR = "openai/whisper-tiny"
CPU = torch.device("cpu")


class Reading(NamedTuple):
    path: Path
    texts: list[str]
    spans: list[tuple[float, float]]
    music: tuple[float, float]
    guest: tuple[float, float]


@pytest.fixture(scope="module")
def reading(data, tmp_path_factory):
    """An MP3 of ten real sentences. Music follows the fifth, and another speaker has the last three."""
    with open(data / "asterisk-en/metadata.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if 40 < len(row["text"]) < 60 and row["text"].count(".") == 1]
    rows = [row for row in rows if row["text"][0].isupper()][::2][:10]
    sounds = [audio.read(data / "asterisk-en" / row["file_name"], RATE) for row in rows]
    sounds.insert(5, audio.read(data / "music/audio/warzone_track13.opus", RATE, 60, 5 * RATE))
    sounds += [clip.read(RATE) for clip in audiotrain.check(data / "layouts/coqui-ljspeech").clips[3:6]]
    ends = np.cumsum([len(sound) / RATE + 0.7 for sound in sounds])
    spans = [(end - len(sound) / RATE, end) for end, sound in zip(ends, sounds, strict=True)]
    path = tmp_path_factory.mktemp("reading") / "talk.mp3"
    audio.write(path, np.concatenate([np.pad(sound, (round(0.7 * RATE), 0)) for sound in sounds]), RATE)
    return Reading(path, [row["text"] for row in rows], spans[:5] + spans[6:-3], spans[5], spans[-3])


@pytest.fixture(scope="module")
def labels(reading, tmp_path_factory):
    return audiotrain.label(reading.path, tmp_path_factory.mktemp("labels"), asr=ASR)


def span_of(row):
    return float(row["start"]), float(row["end"])


def test_each_sentence_becomes_a_clip_with_its_words(reading, labels):
    rows = [row for row in labels.rows if not row["flag"]]
    assert np.abs(np.array([span_of(row) for row in rows]) - reading.spans).max() < 0.5
    assert error_rates(reading.texts, [row["text"] for row in rows], "en")["wer"] < 0.15
    assert {(row["language"], row["labelled_by"]) for row in rows} == {("en", f"model-labelled by {ASR}")}
    assert all(0.4 < float(row["confidence"]) <= 1 for row in rows)


def test_music_is_left_out_and_another_voice_is_another_speaker(reading, labels):
    (music,) = labels.left_out
    assert music.reason == "music or noise"
    assert music.start < reading.music[0] < reading.music[1] < music.end
    is_guest = [span_of(row)[1] > reading.guest[0] for row in labels.rows]
    assert [(row["flag"], row["speaker"]) == ("second speaker", "other") for row in labels.rows] == is_guest
    assert any(is_guest)


def test_a_script_gives_its_own_words_and_what_it_lacks_is_left_out(reading):
    written = [text.replace(".", "!") for text in reading.texts[1:]]
    skipped = "The lighthouse keeper counted the gulls on the rail, and wrote the number in his book."
    Path("script.md").write_text("\n\n".join([*written[:3], skipped, *written[3:]]), encoding="utf-16")
    labels = audiotrain.label(reading.path, "out", asr=ASR, language="English", script="script.md")
    assert [row["text"] for row in labels.rows] == written
    starts = [reading.spans[0][0], reading.music[0], reading.guest[0]]
    assert all(any(abs(stretch.start - start) < 1 for stretch in labels.left_out) for start in starts)

    Path("script.md").write_text(skipped)
    with pytest.raises(UserError, match=r"of the speech is found in script\.md"):
        audiotrain.label(reading.path, "out", asr=ASR, language="en", script="script.md")


def test_a_killed_label_carries_on_to_the_same_table(reading, labels, cli):
    command = ["label", reading.path, "out", "--asr", ASR, "--language=en", "--no-language-check", "--cache=cache"]
    process = launch(*command)
    wait_for(lambda: any(b'"en":' in shard.read_bytes() for shard in Path("cache").glob("v1/labels/*.data")), process)
    time.sleep(0.1)  # For the batch's index, which is written after its transcripts.
    process.kill()
    process.communicate()
    assert not Path("out/metadata.csv").exists()
    assert "Resuming: 8 of " in cli(*command)
    with open("out/metadata.csv", encoding="utf-8-sig") as file:
        assert [row["text"] for row in csv.DictReader(file)] == [row["text"] for row in labels.rows]


def test_a_voice_labels_its_recording_keeps_corrections_and_says_so_on_its_card(reading, labels, cli):
    command = ["solver=tts/voice", f"dset={reading.path}", "run_dir=run", f"datasource.label.asr={ASR}"]
    command += ["model=mini", "generate.every_steps=0", "dataset.batch_size=2", "cache.variants=1"]
    assert "audiotrain label PATH OUT" in cli(*command, "datasource.label.use=false", code=2)
    table = Path("run/labels/talk.mp3/metadata.csv")
    assert f"To correct them, edit {table}" in cli(*command, "optim.steps=1")

    table.write_text(table.read_text().replace(labels.rows[0]["text"], labels.rows[0]["text"].upper()))
    assert "The data has changed" in cli(*command, "optim.steps=2", code=2)
    shutil.move("run", "moved")
    cli("export", "moved", "voice")
    assert "model-labelled by openai/whisper-tiny" in Path("voice/README.md").read_text().replace("\\", "")


def test_transcribed_clips_that_a_limit_drops_are_not_labelled_anew(cli):
    tone("data/a.wav", 2).with_suffix(".txt").write_text("These words are known.")
    assert "1 too long" in cli("solver=tts/voice", "dset=data", "run_dir=run", "datasource.max_duration=1", code=2)
    assert not Path("run/labels").exists()


def test_a_real_loop_is_a_fault_and_not_a_transcript(data):
    word = audio.read(data / "asterisk-en/audio/activated.flac", RATE)
    heard = asr.LabellingASR(ASR, CPU).transcribe([np.tile(word, 16), word], "en")
    assert [transcript.fault for transcript in heard] == [asr.LOOP, ""]


@pytest.mark.slow
def test_an_unknown_language_and_a_recording_without_speech_are_named(cli):
    audio.write("hiss.wav", np.random.default_rng(0).uniform(-0.1, 0.1, 5 * RATE).astype(np.float32), RATE)
    assert "Did you mean english?" in cli("label", "hiss.wav", "out", "--asr", ASR, "--language", "englsh", code=2)
    assert "No speech was found in hiss.wav" in cli("label", "hiss.wav", "out", "--asr", ASR, code=2)


def test_voice_activity_is_what_sileros_own_package_gives(data):
    if not hasattr(torch.jit, "load"):
        pytest.skip("this torch cannot load Silero's TorchScript model")
    theirs = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    word = audio.read(data / "asterisk-en/audio/activated.flac", RATE)
    frames = vad.framed(np.pad(word / np.abs(word).max(), RATE // 2))
    silence = np.zeros((vad.WARM_UP_FRAMES, vad.FRAME), np.float32)
    expected = [theirs(frame, RATE).item() for frame in torch.from_numpy(np.concatenate([silence, frames]))]
    assert min(expected) < 0.1 < 0.9 < max(expected)
    assert vad.speech_probabilities(frames) == pytest.approx(expected[len(silence) :], abs=1e-4)


def prompt(data, name):
    return audio.read(data / f"asterisk-en/audio/{name}.flac", RATE)


def one_after_another(sounds):
    return np.concatenate([np.pad(sound, round(0.4 * RATE)) for sound in sounds])


def lines_of(data, corpus, speaker, count):
    with open(data / corpus / "metadata.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["speaker"] == speaker and 35 < len(row["text"]) < 70]
    return [audio.read(data / corpus / row["file_name"], RATE) for row in rows[:: len(rows) // count][:count]]


def test_a_reader_is_one_speaker_and_two_actors_are_two(data):
    voices = [("fillets-cs", "big_fish"), ("fillets-cs", "small_fish"), ("asterisk-en", "en_US_f_Allison")]
    encoder = SpeakerEncoder(CPU)
    big, small, allison = ([encoder(line, RATE) for line in lines_of(data, *voice, 20)] for voice in voices)
    assert cluster_speakers(allison, [3] * 20) == [0] * 20
    assert cluster_speakers(allison + big[:1], [3] * 21) == [0] * 20 + [1]
    speakers = cluster_speakers(big + small, [3] * 40)
    of_big, of_small = Counter(speakers[:20]), Counter(speakers[20:])
    assert of_big.keys().isdisjoint(of_small)
    assert min(max(of_big.values()), max(of_small.values())) >= 15  # The actors alter their voices in a few lines.


def test_labelling_again_transcribes_only_new_audio_and_moves_corrections(data, cli):
    names = ["agent-pass", "conf-getconfno", "conf-onlyperson"]
    sound = one_after_another([prompt(data, name) for name in names])
    audio.write("audio/a.wav", sound, RATE)
    _, deleted, corrected = audiotrain.label("audio", "out", asr=ASR, cache="cache").rows
    table = Path("out/metadata.csv")
    kept = [line for line in table.read_text().splitlines(keepends=True) if deleted["text"] not in line]
    table.write_text("".join(kept).replace(corrected["text"], "My own words."))

    audio.write("audio/b.wav", prompt(data, "all-circuits-busy-now"), RATE)
    assert "Resuming: 3 of 4" in cli("label", "audio", "out", "--asr", ASR, "--cache", "cache")
    trimmed = float(deleted["start"]) - 0.1
    audio.write("audio/a.wav", sound[round(trimmed * RATE) :], RATE, overwrite=True)
    mine, added = audiotrain.label("audio", "out", asr=ASR, cache="cache").rows
    assert (mine["text"], added["file_name"]) == ("My own words.", "../audio/b.wav")
    assert float(mine["start"]) == pytest.approx(float(corrected["start"]) - trimmed, abs=0.03)


def test_a_language_that_the_audio_contradicts_stops_the_command(data, cli):
    audio.write("talk.wav", one_after_another([prompt(data, "conf-onlyperson")]), RATE)
    command = ["label", "talk.wav", "out", "--asr", ASR, "--language", "deu"]
    assert f"given as de, but {ASR} detects en" in cli(*command, code=2)
    assert not Path("out/metadata.csv").exists()
    cli(*command, "--no-language-check")
    assert ",de," in Path("out/metadata.csv").read_text()


def test_a_line_in_another_language_is_left_out(data):
    czech = audio.read(data / "fillets-cs/audio/airplane_let-v-vrak0.ogg", RATE)
    audio.write(
        "talk.wav", one_after_another([prompt(data, "agent-pass"), czech, prompt(data, "conf-getconfno")]), RATE
    )
    labels = audiotrain.label("talk.wav", "out", asr=ASR)
    assert [row["text"].split()[:2] for row in labels.rows] == [["Please", "enter"]] * 2
    assert {stretch.reason for stretch in labels.left_out} == {"in another language"}


@pytest.mark.parametrize("first_track_level", [0.3, 0])
def test_audio_tracks_are_named_and_the_chosen_one_trains(data, cli, first_track_level):
    speech = one_after_another([prompt(data, "conf-onlyperson")])
    tracks = {"Desktop": first_track_level * np.sin(np.arange(len(speech), dtype=np.float32) / 5), "Mic": speech}
    with av.open("session.mkv", "w") as container:
        streams = [container.add_stream("pcm_f32le", RATE, layout="mono") for _ in tracks]
        for stream, title in zip(streams, tracks, strict=True):
            stream.metadata["title"] = title
        for stream, samples in zip(streams, tracks.values(), strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    for option in ([], ["--track", 3]):
        printed = cli("label", "session.mkv", "out", *option, code=2)
        assert "1: Desktop" in printed
        assert "2: Mic" in printed
    cli("label", "session.mkv", "out", "--track", 2, "--asr", ASR)
    Path("session.mkv").rename("renamed.mkv")
    cli("label", "renamed.mkv", "out", "--track", 2, "--asr", ASR)
    (clip,) = audiotrain.check("out").clips
    assert "only person" in clip.text
    assert np.array_equal(clip.read(RATE), speech[round(clip.start * RATE) :][: round(clip.duration * RATE)])


SENTENCES = {
    "ta": "இன்று காலையில் நாங்கள் கடற்கரைக்குச் சென்றோம், அங்கே குழந்தைகள் மணலில் விளையாடிக் கொண்டிருந்தார்கள். "
    "மாலையில் மழை பெய்ததால் எல்லோரும் வீட்டுக்குத் திரும்பினார்கள்.",
    "ka": "დღეს დილით ზღვის სანაპიროზე წავედით, სადაც ბავშვები ქვიშაში თამაშობდნენ. საღამოს წვიმა დაიწყო და ყველანი "
    "სახლში დავბრუნდით, რომ ცხელი ჩაი დაგველია.",
    "hi": "आज सुबह हम समुद्र के किनारे गए, जहाँ बच्चे रेत में खेल रहे थे। शाम को बारिश होने लगी और सब लोग घर लौट आए।",
}


@pytest.mark.slow
@pytest.mark.parametrize("code", SENTENCES)
def test_the_limits_on_a_transcript_suit_every_script(code):
    text = SENTENCES[code]
    assert not asr.repeats_itself(text)
    assert asr.repeats_itself(text[:20] * 8)
    model = asr.Whisper(ASR, CPU)
    tokens_per_second = 16 * len(model.processor.tokenizer.encode(text, add_special_tokens=False)) / len(text)
    assert 10 < tokens_per_second < model.tokens_per_second(code)
    (parts,) = model.split_to_fit([np.ones(30 * RATE, np.float32)], code)
    assert max(map(len, parts)) / RATE * tokens_per_second < asr.MAX_TOKENS


def test_a_fine_tuned_whisper_needs_no_generation_config(data):
    original = asr.Whisper(ASR, CPU)
    original.model.save_pretrained("tuned")
    original.processor.save_pretrained("tuned")
    Path("tuned/generation_config.json").unlink()
    sound = prompt(data, "conf-onlyperson")
    audio.write("talk.wav", one_after_another([sound]), RATE)
    (row,) = audiotrain.label("talk.wav", "out", asr="tuned").rows
    assert "only person" in row["text"]
    assert "only person" in EvaluationASR("tuned", "en-us", CPU)([sound], RATE)[0]
    codes = {"nb": "no", "cmn": "zh", "fil": "tl", "deu": "de", "ger": "de", "jv": "jw", "zh_Hant": "zh", "Czech": "cs"}
    tuned = asr.Whisper("tuned", CPU)
    assert {language: tuned.code_of(language) for language in codes} == codes

    Path("tuned/tokenizer.json").unlink()
    with pytest.raises(UserError, match="tokenizer"):
        audiotrain.label("talk.wav", "out", asr="tuned")


def test_the_batch_shrinks_until_it_fits_in_memory(data):
    sounds = [prompt(data, name) for name in ("auth-thankyou", "conf-onlyperson", "all-circuits-busy-now")]
    model = asr.LabellingASR(ASR, CPU)
    room = 1

    def refuse_a_larger_batch(_, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.model.model.encoder.conv1.register_forward_pre_hook(refuse_a_larger_batch)
    heard = model.transcribe(sounds, "en")
    assert all(word in transcript.text for word, transcript in zip(("you", "person", "busy"), heard, strict=True))
    room = 0
    with pytest.raises(UserError, match="Give a smaller --asr"):
        model.transcribe(sounds, "en")
