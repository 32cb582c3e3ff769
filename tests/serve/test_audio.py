import base64
import io
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mylab
import numpy as np
import openai
import pytest
import soundfile
from helpers import finish, launch, tone
from serving import ALIGNED_VOICE, BEEPING_VOICE, PARLER, STEREO_MELODY_MODEL, client_of, serving_in_thread

import audiotrain
from audiotrain import audio

SPEECH, MUSIC = "/v1/audio/speech", "/v1/audio/music"
TEXT = "Please enter the conference number, and then wait for the tone. Thank you."
TIMING = ["bpm", "bars", "meter", "loop"]
ENDLESS = {"model": "run", "input": "flute", "duration": 1000, "response_format": "pcm"}


@pytest.fixture(scope="module")
def server(trained):
    models = (ALIGNED_VOICE, trained, STEREO_MELODY_MODEL, PARLER, BEEPING_VOICE)
    with serving_in_thread(*models, max_duration=1000, max_requests=6, batch_size=4) as started:
        yield started


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)


@pytest.fixture(scope="module")
def spoken():
    return audiotrain.load(ALIGNED_VOICE).generate(TEXT)


def samples_of(wav):
    return soundfile.read(io.BytesIO(wav), dtype="float32")[0].T


def envelope(samples):
    return np.abs(samples[: len(samples) // 3200 * 3200]).reshape(-1, 3200).mean(1)


@pytest.mark.parametrize("format", [openai.omit, "mp3", "opus", "aac", "flac", "wav", "pcm"])
def test_openais_client_gets_the_voices_own_speech_in_every_format(client, spoken, format):
    content = client.audio.speech.create(model="tts-1", voice="alloy", input=TEXT, response_format=format).content
    if format == "pcm":
        soundfile.write("sound", np.frombuffer(content, "<i2"), 24000, format="WAV")
    else:
        Path("sound").write_bytes(content)
    heard = audio.read("sound", 32000)
    assert len(heard) == pytest.approx(len(spoken), abs=3200)
    assert heard.std() == pytest.approx(spoken.std(), rel=0.15)
    if format in ("flac", "wav"):
        assert np.corrcoef(envelope(samples_of(content)), envelope(spoken))[0, 1] > 0.9


def test_speech_streams_as_audio_and_as_events(client):
    request = {"model": "voice", "voice": {"id": "default"}, "input": TEXT, "response_format": "pcm"}
    with client.audio.speech.with_streaming_response.create(**request) as response:
        chunks = list(response.iter_bytes())
    with client.audio.speech.with_streaming_response.create(**request, stream_format="sse") as response:
        *deltas, done = (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)
    assert len(deltas) > 2
    assert {event["type"] for event in deltas} == {"speech.audio.delta"}
    assert b"".join(base64.b64decode(event["audio"]) for event in deltas) == b"".join(chunks)
    assert (done["type"], done["usage"]["input_tokens"]) == ("speech.audio.done", len(TEXT))


def test_speed_voice_and_pitch_each_change_the_speech(server):
    def say(**changes):
        return server.get(SPEECH, {"input": "Abc cab.", "response_format": "pcm", "seed": 0} | changes)

    usual = say()
    assert say(voice="alloy", model="gpt-4o-mini-tts", instructions="Ignored.", stream=True) == usual
    assert len(say(speed=2)) == pytest.approx(len(usual) / 2, rel=0.1)
    assert say(pitch=3) != usual
    commonest, quick, slow = (say(model="voice_export", voice=name) for name in (None, "quick", {"id": "slow"}))
    assert commonest == quick != slow


def test_each_checkpoint_of_a_run_can_be_asked_for(train):
    train("checkpoint.every_steps=2", "optim.lr=0.1")
    with serving_in_thread("run") as server:
        best = server.get("/v1/models/run")["step"]
        request = {"input": "flute", "seed": 0, "response_format": "pcm"}
        music = {name: server.get(MUSIC, request | {"model": name}) for name in ("run", "run@2", "run@4")}
    assert music["run"] == music[f"run@{best}"]
    assert music["run@2"] != music["run@4"]


def test_instructions_describe_parlers_voice(server):
    request = {"model": "parler", "input": "Hello.", "seed": 1, "response_format": "pcm"}
    assert (
        server.get(SPEECH, request | {"instructions": "Calm."})
        != server.get(SPEECH, request)
        == server.get(SPEECH, request)
    )


@pytest.mark.parametrize(
    ("changes", "kind", "message", "param"),
    [
        ({"model": "voic"}, openai.NotFoundError, "Did you mean voice", "model"),
        ({"model": "../run"}, openai.NotFoundError, "There is no model", "model"),
        ({"model": "voice@5"}, openai.NotFoundError, "There are: 3", "model"),
        ({"model": "run"}, openai.BadRequestError, "/v1/audio/music", "model"),
        ({"model": "voice_export", "voice": "slwo"}, openai.BadRequestError, "Did you mean slow", "voice"),
        ({"input": "a" * 4097}, openai.BadRequestError, "4096", "input"),
        ({"input": "今天天气很好。"}, openai.BadRequestError, "cannot read", "input"),
        ({"speed": 5}, openai.BadRequestError, "speed", "speed"),
        ({"response_format": "ogg"}, openai.BadRequestError, "opus", "response_format"),
    ],
)
def test_mistakes_are_openais_own_errors(client, changes, kind, message, param):
    with pytest.raises(kind, match=message) as raised:
        client.audio.speech.create(**{"model": "tts-1", "voice": "alloy", "input": "Hello."} | changes)
    assert raised.value.param == param


def test_odd_requests_are_answered_in_the_same_shape(server):
    assert "not valid JSON" in server.refusal(SPEECH, "{")
    assert "temprature" in server.open(SPEECH, {"input": "Hi.", "temprature": 2}).getheader("X-Notes")
    assert "not its name" in server.refusal(MUSIC, {"melody": "tune.wav"})
    assert "JSON object" in server.refusal(SPEECH, "[]")
    assert "speed" in server.refusal(SPEECH, '{"input": "a", "speed": NaN}')
    assert "Not Found" in server.refusal("/v1/chat/completions", {}, status=404)
    assert "prompt_audio" in server.refusal(MUSIC, {"prompt_audio": "a.wav"})
    assert "limit of 1000 s" in server.refusal(MUSIC, {"duration": 1001})
    assert "limit of 100,000 bytes" in server.refusal(SPEECH, "", status=413, Content_Length="100001")
    assert "limit of 100,000 bytes" in server.refusal(SPEECH, iter([b" " * 60_000] * 2), status=413)
    assert "valid string" in server.refusal(SPEECH, {"input": "Half an emoji: \ud83d"})
    assert server.get(SPEECH, {"input": "Hello\0there 😀"}) == server.get(SPEECH, {"input": "Hello there 😀"})


def test_it_describes_its_models_and_its_routes(server, client):
    models = {model.id: model for model in client.models.list()}
    assert list(models) == ["voice", "run", "export", "parler", "voice_export"]
    assert (models["voice_export"].voices, models["voice"].controls) == (["quick", "slow"], ["speed", "pitch"])
    assert (models["export"].channels, models["export"].controls) == (2, [*TIMING, "chords", "melody"])
    assert client.models.retrieve("run").labels == {"artist": ["Ana", "Bo"]}
    assert {SPEECH, MUSIC, "/health"} <= server.get("/openapi.json")["paths"].keys()


def test_music_is_what_the_model_streams_and_its_seed_makes_it_again(server, trained):
    request = {"prompt": "a flute kazoo", "duration": 2.5, "labels": {"artist": "Bo"}, "response_format": "wav"}
    response = server.open(MUSIC, request)
    first, seed = response.read(), int(response.getheader("X-Seed"))
    assert "kazoo" in response.getheader("X-Notes")
    assert server.get(MUSIC, request | {"seed": seed}) == first != server.get(MUSIC, request)
    chunks = audiotrain.load(trained).stream("a flute kazoo", duration=2.5, labels={"artist": "Bo"}, seed=seed)
    expected = np.concatenate([chunk.samples for chunk in chunks]).clip(-1, 1)
    np.testing.assert_allclose(samples_of(first), expected, atol=1e-3)


def test_a_melody_is_uploaded_and_never_named(server):
    def with_melody(content, **changes):
        return {"model": "export", "melody": base64.b64encode(content).decode(), "response_format": "wav"} | changes

    tune = tone("songs/tune.mp3", 1.5)
    assert samples_of(server.get(MUSIC, with_melody(tune.read_bytes()))).shape == (2, pytest.approx(12000, abs=500))
    playlist = f"ffconcat version 1.0\nfile '{tune.absolute()}'\n".encode()
    assert "not an audio file" in server.refusal(MUSIC, with_melody(playlist))
    assert "follows no tune" in server.refusal(MUSIC, with_melody(tune.read_bytes(), model="run"))
    audio.write("silence.flac", np.zeros(1001 * 1000, np.float32), 1000)
    silence = Path("silence.flac").read_bytes()
    assert "limit of 1000 s" in server.refusal(MUSIC, with_melody(silence))
    assert server.refusal(MUSIC, with_melody(silence, duration=1)).startswith("The melody is silent")


def test_a_users_own_classes_are_served_and_their_conditions_are_values_and_never_paths(train):
    train("model.attention._target_=mylab.Gated", "conditioners.loudness._target_=mylab.Loudness")
    values = np.linspace(0, 3, 30, dtype=np.float32)[:, None]
    expected = audiotrain.load("run", plugins=[mylab]).generate("flute", conditions={"loudness": values}, seed=1)
    recording = str(tone("songs/tune.wav").absolute())

    def request(value, name="loudness"):
        return {"input": "flute", "seed": 1, "response_format": "wav", "conditions": {name: value}}

    with serving_in_thread("run", plugins=["mylab"], max_duration=2) as server:
        assert server.get("/v1/models/run")["conditions"] == {"loudness": 1}
        served = samples_of(server.get(MUSIC, request(values.tolist())))
        np.testing.assert_allclose(served, expected.clip(-1, 1), atol=1e-3)
        assert "not a string" in server.refusal(MUSIC, request(recording))
        assert "Did you mean loudness" in server.refusal(MUSIC, request(recording, "loudnes"))
        assert "[frames, 1]" in server.refusal(MUSIC, request([[1, 2]]))
        assert "[frames, 1]" in server.refusal(MUSIC, request([]))
        assert "same number" in server.refusal(MUSIC, request([[1], [1, 2]]))
        assert "conditions" in server.refusal(MUSIC, request([[1e300]]))
        assert "limit of 2 s" in server.refusal(MUSIC, request([[1]] * 101))
        assert "1,000,000 numbers" in server.refusal(MUSIC, request([[1] * 1_000_001]), status=413)


@pytest.mark.slow
def test_a_full_queue_answers_429_and_listeners_who_leave_stop_the_work(server, client):
    server.wait_until("/health", lambda health: not health["requests"])
    listeners = [server.open(MUSIC, ENDLESS) for _ in range(5)]
    assert server.get(SPEECH, {"input": "Still heard."})
    server.wait_until("/health", lambda health: health["requests"] == 5)
    listeners.append(server.open(MUSIC, ENDLESS))
    with pytest.raises(openai.RateLimitError, match="limit of 6") as raised:
        client.audio.speech.create(model="tts-1", voice="alloy", input="Hello.")
    assert raised.value.response.headers["Retry-After"] == "1"

    for listener in listeners:
        listener.hang_up()
    server.wait_until("/health", lambda health: not health["requests"])
    server.get(MUSIC, ENDLESS | {"duration": 1})
    before = server.get("/health")["seconds_made"]
    server.get(MUSIC, ENDLESS | {"duration": 5})
    assert server.get("/health")["seconds_made"] == pytest.approx(before + 5, abs=0.02)


def test_requests_that_arrive_together_are_batched_and_sound_as_they_do_alone():
    requests = [{"input": f"Number {n}. Thank you.", "speed": 1 + n / 4, "response_format": "wav"} for n in range(6)]
    with serving_in_thread(ALIGNED_VOICE, batch_size=4) as server:
        alone = [server.get(SPEECH, request) for request in requests]
        assert server.get("/health")["largest_batch"] == 1
        together = list(ThreadPoolExecutor(6).map(lambda request: server.get(SPEECH, request), requests))
        assert 1 < server.get("/health")["largest_batch"] <= 4
    for one, other in zip(alone, together, strict=True):
        assert len(one) == len(other)
        assert np.corrcoef(envelope(samples_of(one)), envelope(samples_of(other)))[0, 1] > 0.95


@pytest.mark.slow
def test_sigterm_finishes_what_is_playing(trained):
    process = launch("serve", trained, "--port", 0)
    playing = client_of(process).open(MUSIC, ENDLESS | {"duration": 40})
    process.send_signal(signal.SIGTERM)
    assert len(playing.read()) == 40 * 24000 * 2
    finish(process)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once_and_quietly(trained):
    process = launch("serve", trained, "--port", 0, "--max-duration", 1000)
    playing = client_of(process).open(MUSIC, ENDLESS)
    process.send_signal(signal.SIGINT)
    assert "Finishing 1 request" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert not finish(process, -signal.SIGINT)
    playing.hang_up()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example:8000"},
        {"Host": "127.0.0.1.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
    ],
)
def test_another_site_cannot_drive_it(server, headers):
    assert server.refusal(SPEECH, {"input": "Hello."}, status=403, **headers)
    assert server.refusal("/v1/models", status=403, **headers)
    assert server.get("/v1/models", Host=f"localhost:{server.port}", Origin=f"http://localhost:{server.port}")


def test_a_key_guards_all_but_the_page_and_lets_a_proxys_name_in(trained):
    with serving_in_thread(trained, api_key="secret", allowed_hosts=("Voice.example",)) as server:
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="guess").models.list()
        assert "API key" in server.refusal("/api/runs/run", status=401)
        assert server.get("/health")["status"] == "ok"
        proxied = {"Host": "voice.example", "Origin": "https://voice.example"}
        assert server.get("/v1/models", Authorization="Bearer secret", **proxied)["data"]


def test_a_start_that_cannot_work_says_why(cli, server, trained):
    assert "needs a key" in cli("serve", trained, "--host", "0.0.0.0", code=2)
    assert "Choose another --port" in cli("serve", trained, "--port", server.port, code=2)
    assert "--max-requests" in cli("serve", trained, "--max-requests", 0, code=2)
    assert re.search("Error: .*nowhere", cli("serve", "nowhere", "--port", 0, code=2))
