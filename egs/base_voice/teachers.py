"""Make the base voice's corpus: synthetic speech of random words, by many speakers, with transcripts in IPA.

python egs/base_voice/teachers.py OUT
"""

import argparse
import csv
import ctypes
import json
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import count
from pathlib import Path

import espeakng_loader
import numpy as np
import onnxruntime
import soundfile
import soxr
import wordfreq
from huggingface_hub import hf_hub_download

from audiotrain.text.phonemes import is_ipa
from audiotrain.text.transcripts import to_symbols

RATE = 18000  # Every speaker fills this band, however far the voice was lowered.
PIPER_VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
}
SPEAKERS_PER_PIPER_VOICE = 16
ESPEAK_VARIANTS = ["m1", "m3", "m7", "f2", "f4", "f5"]
SECONDS = {"piper": 165, "espeak": 200}  # For each speaker.
# Czech and Slovak are left out, so that they can show what the base does for a language that it never heard.
LANGUAGES = "ar bg ca da de el es fa fi fr hi hu id is it lt lv nb nl pl pt ro ru sl sv ta tr uk".split()  # noqa: SIM905
FOREIGN_SHARE = 0.2  # Of a Piper voice's sentences. They have sequences of sounds that English lacks.
VOCABULARY = 30_000
FREQUENCY_POWER = 0.75  # Below 1, rare words are drawn more often than in real text.

# The Piper voices were trained on eSpeak's British symbols. These rules rewrite American symbols, in order.
AS_PIPER_READS = [
    ("oʊ", "əʊ"), ("æ", "a"), ("ɑː(?!ɹ)", "ɒ"), ("ɔ(?![ːɪ])", "ɒ"), ("oː", "ɔː"), ("ɚɹ?", "əɹ"), ("ᵻ", "ɪ"),
    ("[ɾʔ]", "t"), ("n̩", "ən"), ("ɛɹ(?![ˈˌ]?[aeiouɐɑɒɔəɛɪʊʌ])", "eə"),
]  # fmt: skip
# The nearest sounds that the Piper voices have, for the sounds of other languages.
NEAREST_ENGLISH = str.maketrans(
    dict(zip("rɾɽʁxχɣçβʋyʏøœɵɨɯʉɲɳɫɭʎcɟqʈɖʂʐɕʑħ", "ɹɹɹɹhhɡhvvuʊəəʊɪʊunnllltdktdʃʒʃʒh", strict=True))
)
ENGLISH_SYMBOLS = re.compile("[abdefhijklmnopstuvwzæðŋɐɑɔəɛɜɡɪɹʃʊʌʒθˈˌː ,.?]+")


@cache
def vocabulary(language: str) -> tuple[list[str], np.ndarray]:
    """Words, and the probability of drawing each. Single letters and foreign or abbreviated words are left out."""
    frequencies = wordfreq.get_frequency_dict(language, "best")
    words = [word for word in wordfreq.top_n_list(language, VOCABULARY) if re.fullmatch(r"[^\d_.:]+", word)]
    if language == "en":
        words = [word for word in words if re.fullmatch("[a-z']*[aeiouy][a-z']*", word)]
    elif not words[0].isascii() and "LATIN" not in unicodedata.name(words[0][0]):
        words = [word for word in words if not word.isascii()]
    weights = np.array([frequencies[word] for word in words]) ** FREQUENCY_POWER
    return words, weights / weights.sum()


def random_sentence(language: str, rng: np.random.Generator) -> str:
    words, probabilities = vocabulary(language)
    lengths = rng.integers(1, 10, rng.choice([1, 2], p=[0.65, 0.35]))
    clauses = [" ".join(words[row] for row in rng.choice(len(words), length, p=probabilities)) for length in lengths]
    return ", ".join(clauses) + rng.choice([".", "?"], p=[0.9, 0.1])


def ipa_of(text: str, language: str) -> str:
    return to_symbols([text], language, phonemes=True)[0]


@cache
def piper_voice(name: str) -> tuple[onnxruntime.InferenceSession, dict]:
    model, config = (hf_hub_download("rhasspy/piper-voices", PIPER_VOICES[name] + end) for end in ("", ".json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options), json.loads(Path(config).read_text(encoding="utf-8"))


def piper_says(name: str, ipa: str, length_scale: float) -> tuple[np.ndarray, int]:
    session, config = piper_voice(name)
    for pattern, replacement in AS_PIPER_READS:
        ipa = re.sub(pattern, replacement, ipa)
    ids = [config["phoneme_id_map"][symbol][0] for symbol in f"^_{'_'.join(ipa)}_$"]
    scales = np.array([0.5, length_scale, 0.5], np.float32)
    [samples] = session.run(None, {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales})
    return samples.ravel(), config["audio"]["sample_rate"]


def piper_clips(name: str, pace: float, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, int]]:
    while True:
        language = rng.choice(LANGUAGES) if rng.random() < FOREIGN_SHARE else "en"
        ipa = ipa_of(random_sentence(language, rng), language)
        if language != "en":
            ipa = re.sub("[\u0300-\u036fʰʲʔ]", "", unicodedata.normalize("NFD", ipa.translate(NEAREST_ENGLISH)))
        if ENGLISH_SYMBOLS.fullmatch(re.sub("[ɚᵻɾʔ\u0329]", "", ipa)):
            yield ipa, *piper_says(name, ipa, pace * rng.uniform(0.92, 1.08))


def espeak_clips(variant: str, pace: float, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, int]]:
    espeak = ctypes.CDLL(espeakng_loader.get_library_path())
    synchronous, words_per_minute, utf8 = 2, 1, 1  # Constants of eSpeak's API.
    rate = espeak.espeak_Initialize(synchronous, 0, espeakng_loader.get_data_path().encode(), 0)
    blocks = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p)
    def keep(samples: list[int], length: int, events: object) -> int:
        blocks.append(np.array(samples[:length], np.float32) / 2**15)
        return 0

    espeak.espeak_SetSynthCallback(keep)
    for number in count(rng.integers(len(LANGUAGES))):
        language = LANGUAGES[number % len(LANGUAGES)]
        text = random_sentence(language, rng)
        if espeak.espeak_SetVoiceByName(f"{language}+{variant}".encode()):
            raise SystemExit(f"eSpeak has no voice {language}+{variant}.")
        espeak.espeak_SetParameter(words_per_minute, round(165 / pace), 0)
        blocks.clear()
        espeak.espeak_Synth(text.encode(), len(text.encode()) + 1, 0, 1, 0, utf8, None, None)
        yield ipa_of(text, language), np.pad(np.concatenate(blocks), rate // 10), rate


def through_microphone(samples: np.ndarray, decibels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a smooth frequency response and a faint noise floor. `decibels` are gains at mel-spaced frequencies."""
    mels = np.log1p(np.fft.rfftfreq(len(samples), 1 / RATE) / 700)
    gains = 10 ** (np.interp(mels / mels[-1], np.linspace(0, 1, len(decibels)), decibels) / 20)
    filtered = np.fft.irfft(np.fft.rfft(samples) * gains, len(samples))
    levelled = filtered * min(0.07 / filtered.std(), 0.95 / np.abs(filtered).max())
    return levelled + 3e-5 * rng.standard_normal(len(samples))


def write_speaker(out: Path, number: int, teacher: str, warp: float) -> list[tuple[str, str, str]]:
    """Write one speaker's clips, and return their rows. `warp` scales the teacher's pitch and formants."""
    rng = np.random.default_rng(number)
    onnxruntime.set_seed(number)
    speaker = f"{teacher}-{number}"
    engine, clips = ("piper", piper_clips) if teacher in PIPER_VOICES else ("espeak", espeak_clips)
    response = rng.normal(0, 3, 6)
    pace = warp * rng.uniform(0.9, 1.15)  # Resampling by `warp` also changes the speed, which this undoes.
    rows = []
    seconds = 0.0
    (out / speaker).mkdir(parents=True, exist_ok=True)
    for ipa, samples, rate in clips(teacher, pace, rng):
        if not is_ipa(ipa):
            continue
        samples = through_microphone(soxr.resample(samples, rate * warp, RATE), response, rng)
        rows.append((f"{speaker}/{len(rows)}.flac", ipa, speaker))
        soundfile.write(out / rows[-1][0], samples, RATE)
        seconds += len(samples) / RATE
        if seconds >= SECONDS[engine]:
            break
    print(f"{speaker}: {len(rows)} clips", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    speakers = [(variant, 1.0) for variant in ESPEAK_VARIANTS]
    speakers += [("ljspeech", warp) for warp in np.geomspace(0.83, 1.15, SPEAKERS_PER_PIPER_VOICE)]
    speakers += [("john", warp) for warp in np.geomspace(0.87, 1.25, SPEAKERS_PER_PIPER_VOICE)]
    with ProcessPoolExecutor() as pool:
        tables = list(pool.map(partial(write_speaker, out), count(), *zip(*speakers, strict=True)))
    with open(out / "metadata.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file_name", "text", "speaker"), *(row for table in tables for row in table)])


if __name__ == "__main__":
    main()
