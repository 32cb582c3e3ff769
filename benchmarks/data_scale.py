"""Measure the audit and the cache at scale, through the real commands.

    python benchmarks/data_scale.py FOLDER clips 100000   # a table with one short file for each clip
    python benchmarks/data_scale.py FOLDER filled 1000000 # the same, warm only, with the cache filled directly
    python benchmarks/data_scale.py FOLDER hours 3        # one long recording

FOLDER keeps the made-up audio and the cache, so a second call measures only what starts warm.
"""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import soundfile

ONE_STEP = ("solver=musicgen/mini", "optim.steps=1", "cache.variants=1", "generate.every_steps=0")


def measure(name: str, *arguments: object) -> None:
    began = time.perf_counter()
    command = [sys.executable, "-m", "audiotrain", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    print(f"{name:42}{time.perf_counter() - began:8.1f} s{usage.ru_maxrss / 1e6:8.2f} GB", flush=True)


def write_clips(folder: Path, count: int) -> None:
    """Quarter-second files that all differ, a thousand to a folder, each with a sentence and a speaker."""
    rng, template = np.random.default_rng(0), io.BytesIO()
    soundfile.write(template, np.zeros(2000), 8000, format="WAV")
    rows = ["file_name,text,speaker\n"]
    for n in range(count):
        path = folder / f"{n // 1000:04d}/{n:07d}.wav"
        if n % 1000 == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(template.getvalue()[:44] + rng.integers(-9000, 9000, 2000, "<i2").tobytes())
        rows.append(f"{path.parent.name}/{path.name},clip {n % 997},speaker {n % 500}\n")
    (folder / "metadata.csv").write_text("".join(rows))


def fill_cache(data: Path, cache: Path) -> None:
    """Made-up facts and tokens of the right size for every file, so that none is decoded or encoded."""
    from audiotrain.jobs.wiring import make_augmentation

    from audiotrain.cache_store import Store, cache_folder
    from audiotrain.config.compose import compose_config
    from audiotrain.corpus.facts import Facts, stamp_of
    from audiotrain.data.cache import CacheEntries
    from audiotrain.jobs.models import new_model
    from audiotrain.jobs.sources import corpus_of

    with Store(cache_folder(cache) / "audit").appending() as put:
        for folder in sorted(filter(Path.is_dir, data.iterdir())):
            stamps = [stamp_of(entry.path) for entry in os.scandir(folder)]
            put({s: json.dumps(Facts("", "", s.hex(), s.hex(), 2000, 8000, 0.27, 0.0, {})).encode() for s in stamps})
    config = compose_config([*ONE_STEP, f"dset={data}", f"cache.path={cache}"])
    corpus = corpus_of(config)
    codec = new_model(config, corpus.part("train")).codec
    entries = CacheEntries(corpus.clips, 1, codec, make_augmentation(config), cache_folder(cache))
    with entries.store.appending() as put:
        put(dict.fromkeys(entries.keys, bytes(2 * codec.codebooks * 13)))


def write_recording(folder: Path, hours: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with soundfile.SoundFile(folder / "long.wav", "w", 44100, 2) as file:
        for _ in range(hours * 3600):
            file.write(rng.integers(-9000, 9000, (44100, 2), "<i2"))
    (folder / "metadata.csv").write_text("file_name\nlong.wav\n")


def main(root: Path, kind: str, size: int) -> None:
    data, cache, run = (root / f"{kind}-{size}" / name for name in ("data", "cache", "run"))
    if not (data / "metadata.csv").exists():
        (write_recording if kind == "hours" else write_clips)(data, size)
    check = ("check", data, f"cache.path={cache}")
    train = (*ONE_STEP, f"dset={data}", f"cache.path={cache}", f"run_dir={run}")
    if kind == "filled" and not run.exists():
        (
            filling := multiprocessing.Process(target=fill_cache, args=(data, cache))
        ).start()  # Its memory is not measured.
        filling.join()
        run.mkdir()
    elif not run.exists():
        measure("check, the first time", *check)
        measure("fit, encode and train one step", *train)
    measure("check again", *check)
    shutil.rmtree(run)
    measure("train one step from the warm cache", *train)
    print(f"files in the cache: {sum(path.is_file() for path in cache.rglob('*'))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
