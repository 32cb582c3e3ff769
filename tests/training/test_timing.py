import json
import time
from pathlib import Path

import numpy as np


def test_every_logged_step_says_where_its_time_went(trained):
    for record in map(json.loads, (trained / "metrics.jsonl").read_text().splitlines()):
        parts = [record[f"time/{name}"] for name in ("data_wait", "forward", "backward", "optimizer")]
        assert min(parts) > 0
        assert sum(parts) <= record["time/step"]
        assert 1.6 <= record["audio_seconds_per_second"] * record["time/step"] <= 4.001  # Four segments of up to 1 s.
        assert record["utilisation"] > 0


def test_a_run_that_waits_for_data_says_so_once_with_the_remedy(train):
    printed = train("optim.steps=25", "cache.use=false", f"augment.transforms.slow._target_={__name__}.Slow")
    assert printed.count("waiting for data. Set cache.use=true") == 1


class Slow:
    def __call__(self, audio, rate):
        time.sleep(0.03)
        return audio


def test_one_switch_writes_a_profiler_trace(train):
    train("profile=true", "optim.steps=7")
    names = [event.get("name", "") for event in json.loads(Path("run/trace.json").read_text())["traceEvents"]]
    assert np.char.startswith(names, "aten::_fused_adamw_").sum() == 3 * 2  # Two groups.
