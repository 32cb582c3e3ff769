import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import RELEASE, corpus_at

import audiotrain
from audiotrain import UserError, audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.asr import split_at_pauses
from audiotrain.metrics import speech
from audiotrain.metrics.speech import EvaluationASR, MosPredictor, SpeakerEncoder, SpeakerReferences, error_rates

CPU = torch.device("cpu")
RATE = 16000
ROWS = ("real", "codec", "model")


@pytest.fixture(scope="module")
def encoder():
    return SpeakerEncoder(CPU)


class SilentASR:
    """Stands in for Whisper, which takes seconds to find no words in beeps."""

    name = "nobody"

    def __call__(self, sounds, rate, title):
        return ["" for _ in sounds]


@pytest.fixture
def beeps_run(monkeypatch):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    monkeypatch.setattr("audiotrain.metrics.speech.EvaluationASR", lambda *_: SilentASR())


@pytest.fixture
def prompt(data):
    return lambda name: audio.read(str(data / f"asterisk-en/audio/{name}.flac"), RATE)


@pytest.fixture
def without_mos(monkeypatch):
    monkeypatch.setitem(sys.modules, "distillmos", None)


@pytest.fixture
def spectrum_as_speaker(monkeypatch):
    """Stands in for the speaker encoder, whose weights are a download."""

    def embed(sound, rate):
        spectrum = np.abs(np.fft.rfft(sound, 512)) + 1e-6
        return spectrum / np.linalg.norm(spectrum)

    monkeypatch.setattr(speech, "SpeakerEncoder", lambda device: embed)


def clips_of(paths, speaker):
    return [Clip(str(path), speaker=speaker, duration=soundfile.info(path).duration) for path in paths]


def test_mos_is_high_for_a_studio_recording_and_low_under_noise(prompt):
    predictor = MosPredictor(CPU)
    clean = prompt("agent-incorrect")
    noise = np.random.default_rng(0).normal(0, clean.std(), len(clean)).astype(np.float32)
    assert predictor(clean, RATE) > 4
    assert predictor(clean + noise, RATE) < 2.5


def test_a_clip_is_nearest_to_its_own_speaker(encoder, data):
    clips = clips_of(sorted(data.glob("asterisk-en/audio/agent-*.flac"))[:4], "allison")
    for name in ("george", "lucas"):
        clips += clips_of(sorted(data.glob(f"fsdd/recordings/[1-4]_{name}_0.wav")), name)
    references = SpeakerReferences(encoder, clips)
    for clip in clips[::4]:
        sound = audio.read(clip.path, RATE)
        scores = {name: references.similarity(sound, RATE, name, clip) for name in ("allison", "george", "lucas")}
        assert max(scores, key=scores.get) == clip.speaker


def test_level_and_silence_do_not_change_a_voice(encoder, prompt):
    sound = prompt("agent-incorrect")
    assert encoder(sound, RATE) @ encoder(np.pad(sound / 50, 3 * RATE), RATE) > 0.97
    assert not encoder(np.zeros(RATE, np.float32), RATE).any()


def test_a_clip_is_never_compared_with_itself_or_a_copy():
    scored = Clip("a.wav", digest=b"a", duration=2)
    copy = replace(scored, path="copy.wav")
    overlapping = replace(scored, start=1)
    later = replace(scored, start=2)
    another = Clip("b.wav", digest=b"b", duration=2)
    references = SpeakerReferences(None, [scored, copy, overlapping, later, another])
    assert references.others("", without=scored) == [later, another]


def test_words_after_the_first_thirty_seconds_are_heard(prompt):
    asr = EvaluationASR("openai/whisper-tiny", "en", CPU)
    first = np.pad(prompt("agent-loggedoff"), (0, 30 * RATE))
    long, short = asr([np.concatenate([first, prompt("all-circuits-busy-now")]), prompt("auth-thankyou")], RATE)
    assert long.lower().endswith("circuits are busy now.")
    assert error_rates(["Thank you."], [short], "en")["wer"] == 0


def test_a_long_sound_is_cut_in_its_pauses():
    sound = np.ones(70 * RATE, np.float32)
    for second in (22, 47):
        sound[second * RATE : (second + 1) * RATE] = 0
    parts = split_at_pauses(sound)
    assert np.array_equal(np.concatenate(parts), sound)
    assert [len(part) // RATE for part in parts] == [22, 25, 22]


@pytest.mark.slow
def test_mos_and_similarity_reach_the_table_the_report_the_comparison_and_the_card(cli, beeps_run):
    results = audiotrain.evaluate("voice", limit=1)
    assert all(1 <= results[row]["mos"] <= 5 and 0 < results[row]["speaker_similarity"] < 1 for row in ROWS)
    assert results["transcripts"][0]["scores"]["codec"]["mos"] == results["codec"]["mos"]
    cli("report", "voice")
    for shown in (str(results), Path("voice/report.html").read_text(), cli("compare", "voice")):
        assert f"{results['model']['mos']:.2f}" in shown
        assert f"{results['model']['speaker_similarity']:.3f}" in shown
    cli("export", "voice", "out")
    card = Path("out/README.md").read_text()
    assert "`model/mos`" in card
    assert "`real/speaker_similarity`" in card


def test_scores_on_a_text_file_never_pass_for_those_on_held_out_texts(cli, beeps_run, without_mos, spectrum_as_speaker):
    Path("lines.txt").write_bytes("\ufeffab\r\n\r\nca\r\n".encode())
    results = json.loads(cli("evaluate", "voice", "--text-file", "lines.txt", "--limit", 2, "--json"))
    assert [line["text"] for line in results["line_transcripts"]] == ["ab", "ca"]
    assert all("real" in clip and "model" not in clip for clip in results["transcripts"])
    assert "pip install distillmos" in results["not_measured"][0]

    cli("report", "voice")
    assert "the model says 2 lines of lines.txt" in Path("voice/report.html").read_text()
    assert "not on held-out texts: voice (lines.txt)" in audiotrain.compare("voice").warnings[0]
    cli("export", "voice", "out")
    assert "model/wer" not in Path("out/README.md").read_text()


def test_lines_are_shared_among_speakers_and_one_with_a_single_clip_is_named(without_mos, spectrum_as_speaker):
    first, second, third = corpus_at(RELEASE / "beeps").clips[:3]
    clips = [replace(first, speaker="a"), replace(second, speaker="b"), replace(third, speaker="a")]
    model = audiotrain.load(RELEASE / "voice_export")
    results = speech.evaluate(model, clips, SilentASR(), 0, 0, text_file=speech.TextFile("lines", ["a", "b", "c"]))
    assert [line["speaker"] for line in results["line_transcripts"]] == ["a", "a", "b"]
    assert [len(line["scores"]["model"]) for line in results["line_transcripts"]] == [1, 1, 0]
    assert "Speaker similarity leaves out b" in results["not_measured"][1]


def test_a_lines_markup_is_no_word_to_hear_and_a_transcript_has_no_markup(without_mos, spectrum_as_speaker):
    clips = [replace(clip, text="a <break> b") for clip in corpus_at(RELEASE / "beeps").clips[:1]]
    model = audiotrain.load(RELEASE / "voice_export")

    class HearsAB(SilentASR):
        def __call__(self, sounds, *rest):
            return ["a b"] * len(sounds)

    lines = speech.TextFile("lines", ['*a* [pause 1s] <sub alias="b">c</sub>'])
    assert speech.evaluate(model, clips, HearsAB(), 0, 0, text_file=lines)["model"]["wer"] == 0
    assert speech.evaluate(model, clips, HearsAB(), 0, 0)["model"]["wer"] == pytest.approx(1 / 3)


@pytest.mark.usefixtures("own_registry")
def test_a_plug_in_named_mos_takes_the_place_of_the_built_in_measure(beeps_run, spectrum_as_speaker):
    @audiotrain.register("metric", "mos")
    class Own(audiotrain.Metric):
        def __call__(self, sounds, texts, sample_rate):
            return 7

    assert audiotrain.evaluate("voice", limit=1)["model"]["mos"] == 7


def test_speaker_similarities_are_those_of_resemblyzer(encoder, prompt, data):
    czech = audio.read(data / "fillets-cs/audio/airplane_let-v-vrak0.ogg", RATE)
    long, short, other = (encoder(sound, RATE) for sound in (prompt("agent-incorrect"), prompt("activated"), czech))
    # From VoiceEncoder.embed_utterance in Resemblyzer 0.1.4.
    assert [long @ short, long @ other, short @ other] == pytest.approx([0.7615, 0.5535, 0.4562], abs=1e-3)


@pytest.mark.slow
def test_speaker_weights_that_are_missing_or_altered_are_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *names: Path("assets", *names))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(UserError, match=r"offline, copy resemblyzer/pretrained\.pt .* to assets/"):
        SpeakerEncoder(CPU)
    copied = Path("assets/audiotrain/resemblyzer/0.1.4/pretrained.pt")
    copied.parent.mkdir(parents=True)
    torch.save({}, copied)
    with pytest.raises(UserError, match="is not the file that resemblyzer"):
        SpeakerEncoder(CPU)


@pytest.mark.parametrize(
    ("model", "content", "message"),
    [
        ("voice_export", "\n \n", "lines.txt has no text"),
        ("voice_export", "ab\n---\n", "lines.txt has a line with nothing to say, '---'"),
        ("music_export", "ab", "this is a music model"),
    ],
)
def test_a_text_file_that_cannot_be_said_is_refused(model, content, message):
    Path("lines.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        audiotrain.evaluate(RELEASE / model, text_file="lines.txt")
