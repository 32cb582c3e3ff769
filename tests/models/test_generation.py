"""One request gives the same result by every route, whatever it is batched with."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, tone
from serving import ALIGNED_VOICE, BEEPING_VOICE, MUSIC_MODEL, PARLER, serving_in_thread

import audiotrain
from audiotrain.commands.main import main
from audiotrain.models.generation import MusicRequest, SpeechRequest
from audiotrain.models.parler import ParlerTTS

MODELS = {"music": MUSIC_MODEL, "tts": BEEPING_VOICE, "voice": ALIGNED_VOICE, "parler": PARLER}
TEXT = "Abc cab. Bca!\n\nCab, abc?"
OTHER_TEXT = "Bac cba abc. Ab."
SEED = 7


def options_for(family):
    return {"temperature": 0.9} | ({"duration": 1.5} if family == "music" else {})


def flags_for(family):
    options = options_for(family) | {"loudness": -40}  # So quiet that no peak is limited.
    return [str(word) for name, value in options.items() for word in (f"--{name}", value)]


def joined(chunks):
    return torch.cat([chunk.tokens for chunk in chunks], 1), np.concatenate([chunk.samples for chunk in chunks], -1)


def assert_same_audio(wav, *parts, is_levelled=False):
    """The audio is `parts` in a row, apart from rounding to 16 bits and, if `is_levelled`, a gain for each part."""
    samples = soundfile.read(io.BytesIO(wav), dtype="float32")[0]
    for found, part in zip(np.split(samples, np.cumsum([len(part) for part in parts[:-1]])), parts, strict=True):
        gain = found.std() / part.std() if is_levelled else 1
        assert found.any()
        np.testing.assert_allclose(found, gain * part, atol=1e-4)


@pytest.fixture(scope="module", params=MODELS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family):
    return audiotrain.load(MODELS[family])


@pytest.fixture(scope="module")
def chunks(model, family):
    """What every other route is compared with."""
    return list(model.stream(TEXT, seed=SEED, **options_for(family)))


@pytest.fixture
def streamed(chunks):
    return joined(chunks)


@pytest.fixture
def heard_tokens(monkeypatch):
    """A function that returns the tokens that became audio for the requests with `SEED`, since it was last called."""
    chunks = []

    def recording(read):
        def read_and_record(request, *arguments):
            for chunk in read(request, *arguments):
                if request.seed == SEED:
                    chunks.append(chunk)
                yield chunk

        return read_and_record

    def collect():
        tokens, _ = joined(chunks)
        chunks.clear()
        return tokens

    for request_class in (MusicRequest, SpeechRequest):
        monkeypatch.setattr(request_class, "read", recording(request_class.read))
    return collect


def test_python_gives_the_same_tokens_alone_and_in_a_list(model, family, streamed, heard_tokens):
    options, (tokens, samples) = options_for(family), streamed
    assert torch.equal(model.generate_tokens(TEXT, seed=SEED, **options), tokens)
    assert not torch.equal(model.generate_tokens(TEXT, seed=SEED + 1, **options), tokens)
    assert torch.equal(model.generate_tokens([OTHER_TEXT, TEXT], seed=SEED - 1, **options)[1], tokens)
    assert torch.equal(model.generate_tokens([TEXT, OTHER_TEXT], seed=[SEED, 0], **options)[0], tokens)
    whole = model.generate(TEXT, seed=SEED, **options)
    assert torch.equal(heard_tokens(), tokens)
    # A stream of music is decoded a second at a time, so its samples are only alike.
    assert np.array_equal(whole, model.to_audio(tokens) if family == "music" else samples)


def test_requests_that_are_performed_together_keep_their_tokens(model, family, streamed, heard_tokens):
    texts = {0: OTHER_TEXT, SEED: TEXT}
    requests = [model.take(text, seed=seed, **options_for(family)) for seed, text in texts.items()]
    assert requests[0].batch_key == requests[1].batch_key
    requests.append(model.take(TEXT, seed=1, temperature=0.5))
    assert requests[2].batch_key != requests[0].batch_key
    lengths = dict.fromkeys(requests, 0)
    while not all(request.finished for request in requests):
        for request, samples in model.perform(requests):
            lengths[request] += len(samples)
    assert torch.equal(heard_tokens(), streamed[0])
    assert lengths[requests[1]] == len(streamed[1])


def test_files_documents_and_pipes_give_what_python_does(model, family, chunks, heard_tokens, capfdbinary):
    tokens, samples = joined(chunks)
    parts = [chunk.samples for chunk in chunks]
    is_speech = family != "music"

    def generate(*arguments, seed=SEED):
        capfdbinary.readouterr()
        assert main(["generate", str(MODELS[family]), *flags_for(family), "--seed", str(seed), *arguments]) == 0
        return capfdbinary.readouterr().out

    generate("--text", TEXT, "--out", "a.wav")
    assert torch.equal(heard_tokens(), tokens)
    assert_same_audio(Path("a.wav").read_bytes(), samples if is_speech else model.to_audio(tokens), is_levelled=True)

    assert_same_audio(generate("--text", TEXT, "--out", "-"), *parts, is_levelled=is_speech)
    assert torch.equal(heard_tokens(), tokens)

    if is_speech:
        Path("book.md").write_text(TEXT)
        generate("--document", "book.md", "--out", "book.wav", "--batch-size", "2")
        assert torch.equal(heard_tokens(), tokens)
        assert_same_audio(Path("book.wav").read_bytes(), *parts, is_levelled=True)

    Path("lines.txt").write_text(f"Cab.\n{OTHER_TEXT}\n")
    generate("--text-file", "lines.txt", "--out", "folder", seed=SEED - 1)
    assert torch.equal(heard_tokens(), model.generate_tokens(OTHER_TEXT, seed=SEED, **options_for(family)))


def test_the_server_gives_what_python_does_alone_and_in_a_batch(model, family, streamed, heard_tokens):
    tokens, samples = streamed
    with serving_in_thread(MODELS[family]) as server:

        def post(text, seed):
            body = {"input": text, "seed": seed, "response_format": "wav", **options_for(family)}
            return server.get(f"/v1/audio/{model.makes}", body)

        assert_same_audio(post(TEXT, SEED), samples)
        assert torch.equal(heard_tokens(), tokens)
        *_, batched = ThreadPoolExecutor(4).map(post, [OTHER_TEXT] * 3 + [TEXT], [0, 1, 2, SEED])
        assert server.get("/health")["largest_batch"] > 1
    assert_same_audio(batched, samples)
    assert torch.equal(heard_tokens(), tokens)


@pytest.mark.parametrize("seed", range(3))
def test_a_row_that_reaches_its_length_cap_ends_as_it_does_alone(seed, monkeypatch):
    voice = audiotrain.load(BEEPING_VOICE)
    monkeypatch.setattr(voice, "_max_frames", lambda planned: planned // 2)
    short, _ = voice.generate_tokens(["abc", "abcabc"], seed=seed)
    assert torch.equal(short, voice.generate_tokens("abc", seed=seed))


@pytest.mark.parametrize("name", ["melody_export", "prefix_export"])
def test_music_with_different_melodies_is_batched_and_keeps_its_tokens(name):
    model = audiotrain.load(ROOT / "tests/stored/release_10f4733_families" / name)
    melodies = {"a long flute tune": tone("a.wav", 1), "flute": torch.eye(12)[torch.arange(40) // 4]}

    def take_both():
        return [model.take(text, melody=melody, duration=0.6, seed=0) for text, melody in melodies.items()]

    together = take_both()
    assert together[0].batch_key == together[1].batch_key
    pieces = list(model.perform(together))
    for batched, alone in zip(together, take_both(), strict=True):
        samples = np.concatenate([piece for request, piece in pieces if request is batched], -1)
        assert np.array_equal(samples, np.concatenate(list(model.play(alone)), -1))


def test_parler_keeps_the_voice_of_a_documents_first_chunk_in_every_paragraph(cli, monkeypatch):
    batches, decode_batch = [], ParlerTTS.decode_batch

    def recording(model, prompts, options, generator):
        batches.append(([prompt.text for prompt in prompts], options.prefix))
        return decode_batch(model, prompts, options, generator)

    first = audiotrain.load(PARLER).generate_tokens("Hello. Come in.", seed=0)
    monkeypatch.setattr(ParlerTTS, "decode_batch", recording)
    Path("book.md").write_text("Hello. Come in.\n\nSit down.\n\nGo.\n\nStay.")
    cli("generate", PARLER, "--document", "book.md", "--out", "a.wav", "--seed", 0, "--batch-size", 2)
    assert [texts for texts, _ in batches] == [
        ["Hello. Come in."],
        ["Hello. Come in. Sit down.", "Hello. Come in. Go."],
        ["Hello. Come in. Stay."],
    ]
    assert not batches[0][1].numel()
    assert all(torch.equal(prefix, first) for _, prefix in batches[1:])


def test_sentences_are_batched_sixteen_at_once_after_the_first_and_a_document_is_planned_as_it_is_read():
    voice, rows, planned = audiotrain.load(ALIGNED_VOICE), [], []
    decode_batch, symbols = voice.decode_batch, voice.symbols
    voice.decode_batch = lambda prompts, *rest: rows.append(len(prompts)) or decode_batch(prompts, *rest)
    voice.generate_tokens("Go. " * 20)
    assert rows == [1, 16, 3]

    voice.symbols = lambda texts, **options: planned.extend(texts) or symbols(texts, **options)
    next(voice.play(voice.take_document("Go. " * 1000, is_markdown=False, seed=0)))
    assert len(planned) < 5


def test_a_long_first_sentence_is_heard_before_it_is_whole_and_has_no_seam():
    voice = audiotrain.load(ALIGNED_VOICE)
    text = "Please enter the number of the conference that you wish to join, and then wait for the tone to end"
    chunks = list(voice.play(voice.take(text)))
    streamed, whole = np.concatenate(chunks), voice.generate(text)
    assert len(chunks[0]) <= voice.window * voice.codec.hop < len(whole) / 2
    assert len(streamed) == len(whole)
    assert np.array_equal(streamed[-len(chunks[-1]) + 320 :], whole[-len(chunks[-1]) + 320 :])


def test_a_request_that_was_dropped_in_the_middle_of_a_batch_says_so():
    model = audiotrain.load(MUSIC_MODEL)
    request = model.take("flute", duration=3)
    next(model.play(request))
    with pytest.raises(audiotrain.UserError, match="Make a new one"):
        next(model.play(request))
