"""One training job, from a checked config to a finished run."""

import json
import os
import signal
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from audiotrain import __version__, console
from audiotrain.config import targets
from audiotrain.config.compose import to_yaml
from audiotrain.config.keys import Config, is_speech, total_steps
from audiotrain.corpus.summary import refusal
from audiotrain.data.augment import Augmentation
from audiotrain.data.batches import Share
from audiotrain.errors import UserError
from audiotrain.files import write_text
from audiotrain.formats.exporting import write_tensors
from audiotrain.jobs import briefing, finetuning, models, wiring
from audiotrain.jobs import resume_checks as changes
from audiotrain.jobs.loading import bundle_from_checkpoint
from audiotrain.jobs.sources import corpus_of, limits_of
from audiotrain.runs.folder import RunFolder
from audiotrain.training.optimizers import OptimizerConfig
from audiotrain.training.solver import Solver
from audiotrain.training.trainer import Harness


def run_job(config: Config) -> int:
    """Returns the exit code. Every rank runs this."""
    steps = total_steps(config)
    nodes = config["callbacks"] | {"schedule": config["callbacks"]["schedule"] | {"steps": steps}}
    harness = Harness(config["trainer"], targets.build_all("callbacks", nodes), steps, config["fsdp"]["use"])
    augmentation = wiring.make_augmentation(config)
    run = RunFolder(Path(config["run_dir"]).expanduser())
    with run.held() if harness.rank == 0 else nullcontext():
        return _train(config, harness, augmentation, run)


def _train(config: Config, harness: Harness, augmentation: Augmentation, run: RunFolder) -> int:
    began = time.monotonic()
    resume = run.find_resume(config["resume_from"])
    changed = changes.config_changes(config, resume) if resume else []
    corpus = corpus_of(config)
    problems = briefing.data(config, corpus)
    if problems and harness.rank == 0:
        write_text(run.path / "problems.txt", "\n".join(problems) + "\n")
        console.say(f"           all of them are in {run.path / 'problems.txt'}")
    if reason := refusal(corpus, limits_of(config)):
        raise UserError(reason)
    clips = corpus.part("train")
    provenance: dict[str, Any] = {"config": config, "data": changes.data_record(corpus), "version": __version__}
    provenance["folder"] = os.getcwd()  # Where the config's relative paths start.
    step, checkpoint = (resume.step, resume.path) if resume else (0, None)
    if resume:
        changed += changes.data_changes(provenance["data"], resume, config["datasource"]["allow_change"])
        if step >= harness.last_step:
            console.say(f"{checkpoint} is already at step {step:,}. To train further, raise optim.steps.")
            console.say(f"Next: python -m audiotrain generate {checkpoint} --text TEXT --out sample.wav")
            return 0
    if resume:
        model = bundle_from_checkpoint(*resume, weights="raw")
    else:
        model = (finetuning.inherited_model if config["init_from"] else models.new_model)(config, clips)
    del resume  # It maps a file that may be pruned.
    finetuning.freeze(model, config["freeze"])
    models.apply_settings(config, model)
    briefing.model(config, model, clips, harness.describe())
    console.say(f"Run        {run.path}" + (f", resuming from step {step:,}" if checkpoint else ""))
    for line in changed:
        console.say(f"           changed {line}")

    places = {name: node and {"save_dir": str(run.path)} | node for name, node in config["loggers"].items()}
    loggers = targets.build_all("loggers", places)
    harness.start_other_ranks()
    dataset, optim = config["dataset"], config["optim"]
    share = Share.fitting(dataset["batch_size"], dataset["micro_batch_size"], harness.rank, harness.ranks)
    data = wiring.make_data(config, corpus, model, augmentation, share, harness.device)
    if harness.rank == 0:
        run.rewind(step)
        write_text(run.path / "config.yaml", to_yaml(config))
        write_text(run.path / "data.json", json.dumps(briefing.data_report(corpus)))
        if model.adapter and not (checkpoint and run.base.exists()):
            state = model.state_dict()
            write_tensors(run.base, {name: state[name] for name in model.adapter["frozen"]})
    if config["compile"]:
        for block in model.lm.transformer.blocks:
            block.compile()
    optimizer = OptimizerConfig(optim["optimizer"], optim["lr"], **optim["adam"])
    solver = Solver(model.train(), data, optimizer, run, provenance, config["speech"]["ctc_weight"])
    stopped_by = harness.fit(solver, checkpoint, step, config["logging"]["log_tensorboard"], loggers)

    saved = run.checkpoint(solver.global_step)
    if stopped_by:
        console.say(f"Stopped by {signal.Signals(stopped_by).name} and saved {saved}. The same command continues.")
        # Lightning kills every rank as soon as another one fails, so only the first gives the code.
        return 128 + stopped_by if harness.rank == 0 else 0
    console.say(f"Done in {console.span(time.monotonic() - began)}. Saved {saved}")
    briefing.next_steps(run, data.examples, is_speech(config))
    return 0
