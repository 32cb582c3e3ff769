"""Measure the audit and the cache at scale, through the real commands.

    python benchmarks/data_scale.py FOLDER clips 100000   # a table with one short file for each clip
    python benchmarks/data_scale.py FOLDER filled 1000000 # the same, warm only, with the cache filled directly
    python benchmarks/data_scale.py FOLDER moved 40000    # a table with another machine's paths; the audit alone
    python benchmarks/data_scale.py FOLDER hours 3        # one long recording

FOLDER keeps the made-up audio and the cache, so a second call measures only what starts warm.
"""

import io
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import soundfile

ONE_STEP = ["solver=musicgen/mini", "optim.steps=1", "cache.variants=1", "generate.every_steps=0"]
TIMED_STEPS = 100

NOISE_AMPLITUDE = 9000  # Of 16-bit samples.
PEAK = NOISE_AMPLITUDE / 2**15
WAV_HEADER_BYTES = 44
CLIP_RATE = 8000
CLIP_SAMPLES = 2000
CLIP_FRAMES = 13  # A quarter of a second, at the codec's 50 Hz.
CLIPS_PER_FOLDER = 1000
REPEATED_NAMES = 10
RECORDING_RATE = 44100
BYTES_PER_TOKEN = 2


def measure(title: str, arguments: list[str]) -> None:
    """Run a command in its own process, and print its time and peak memory."""
    command = [sys.executable, "-m", "audiotrain", *arguments]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    gigabytes = usage.ru_maxrss / 1e6
    print(f"{title:42}{seconds:8.1f} s{gigabytes:8.2f} GB", flush=True)


def noise(shape: int | tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    return rng.integers(-NOISE_AMPLITUDE, NOISE_AMPLITUDE, shape, dtype="<i2")


def distinct_names(count: int) -> list[str]:
    return [f"{number // CLIPS_PER_FOLDER:04d}/{number:07d}.wav" for number in range(count)]


def repeating_names(count: int) -> list[str]:
    """Every folder has the same few names, so a name alone fits ever more files."""
    return [f"{number // REPEATED_NAMES:05d}/{number % REPEATED_NAMES}.wav" for number in range(count)]


def write_clips(folder: Path, names: list[str], listed_under: str = "") -> None:
    """Quarter-second files that all differ, each with a sentence and a speaker."""
    # All files share a header, and plain bytes are quicker to write than audio.
    template = io.BytesIO()
    soundfile.write(template, np.zeros(CLIP_SAMPLES), CLIP_RATE, format="WAV")
    header = template.getvalue()[:WAV_HEADER_BYTES]

    rng = np.random.default_rng(0)
    rows = ["file_name,text,speaker\n"]
    for number, name in enumerate(names):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(header + noise(CLIP_SAMPLES, rng).tobytes())
        rows.append(f"{listed_under}{name},clip {number % 997},speaker {number % 500}\n")
    (folder / "metadata.csv").write_text("".join(rows))


def write_recording(folder: Path, hours: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with soundfile.SoundFile(folder / "long.wav", "w", RECORDING_RATE, channels=2) as file:
        for _ in range(hours * 3600):
            file.write(noise((RECORDING_RATE, 2), rng))
    (folder / "metadata.csv").write_text("file_name\nlong.wav\n")


def fill_audit_cache(data: Path, cache: Path) -> None:
    """Store made-up facts for every file, so that none is decoded."""
    from audiotrain.corpus.audio_info import AudioInfo, stamp_of
    from audiotrain.utils.cache_store import Store, cache_folder

    folders = sorted(path for path in data.iterdir() if path.is_dir())
    with Store(cache_folder(cache) / "audit").appending() as put:
        for folder in folders:
            entries = {}
            for file in os.scandir(folder):
                stamp = stamp_of(file.path)
                digest = stamp.hex()  # Each file needs its own, or it would count as a duplicate.
                facts = AudioInfo(
                    digest=digest, sound=digest, frames=CLIP_SAMPLES, rate=CLIP_RATE, peak=PEAK, swing=PEAK
                )
                entries[stamp] = json.dumps(facts).encode()
            put(entries)


def fill_token_cache(data: Path, cache: Path) -> None:
    """Store made-up tokens of the right size for every clip, so that none is encoded."""
    from audiotrain.config.compose import compose_settings
    from audiotrain.data.cache import CacheEntries
    from audiotrain.training.datamodule import make_augmentation
    from audiotrain.training.models import new_model
    from audiotrain.training.sources import Sources
    from audiotrain.utils.cache_store import cache_folder

    settings = compose_settings([*ONE_STEP, f"dset={data}", f"cache.path={cache}"])
    corpus = Sources(settings).corpus()
    codec = new_model(settings, corpus.part("train")).codec
    augmentation = make_augmentation(settings)
    entries = CacheEntries(corpus.clips, settings.cache.variants, codec, augmentation, cache_folder(cache))
    tokens = bytes(BYTES_PER_TOKEN * codec.codebooks * CLIP_FRAMES)
    with entries.store.appending() as put:
        put(dict.fromkeys(entries.keys, tokens))


def fill_caches(data: Path, cache: Path) -> None:
    """Only this imports audiotrain, and it runs in its own process: a command's peak memory starts at its parent's."""
    fill_audit_cache(data, cache)
    fill_token_cache(data, cache)


def main(root: Path, kind: str, size: int) -> None:
    folder = root / f"{kind}-{size}"
    data = folder / "data"
    cache = folder / "cache"
    run = folder / "run"
    if not (data / "metadata.csv").exists():
        if kind == "hours":
            write_recording(data, size)
        elif kind == "moved":
            write_clips(data, repeating_names(size), listed_under="/mnt/elsewhere/corpus/")
        else:
            write_clips(data, distinct_names(size))

    check = ["check", str(data), f"cache.path={cache}"]
    train = [*ONE_STEP, f"dset={data}", f"cache.path={cache}", f"run_dir={run}"]
    if kind == "moved":
        shutil.rmtree(cache, ignore_errors=True)
        measure("check, the first time", check)
        measure("check again", check)
        return

    is_warm = run.exists()
    if not is_warm and kind == "filled":
        filling = multiprocessing.Process(target=fill_caches, args=(data, cache))
        filling.start()
        filling.join()
        if filling.exitcode:
            sys.exit("The caches could not be filled.")
        run.mkdir()
    elif not is_warm:
        measure("check, the first time", check)
        measure("fit, encode and train one step", train)

    if not is_warm:
        shutil.rmtree(run)
        measure("the first start from a full cache", train)
    measure("check again", check)
    shutil.rmtree(run)  # A finished run would have no step left to train.
    measure("train one step from the warm cache", train)
    shutil.rmtree(run)
    measure(f"train {TIMED_STEPS} steps", [*train, f"optim.steps={TIMED_STEPS}", "logging.every_steps=1"])
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    print(f"the median step: {statistics.median(record['time/step'] for record in records):.3f} s")
    cache_files = sum(path.is_file() for path in cache.rglob("*"))
    print(f"files in the cache: {cache_files}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
