"""`optim._target_` and `schedule._target_`."""

import copy
from functools import cache

import pytest
import torch
from helpers import assert_same_weights, checkpoint, metrics, small
from lightning.pytorch import LightningModule, Trainer
from torch import nn

import audiotrain
from audiotrain.config.compose import Composition
from audiotrain.training import optimizers
from audiotrain.training.callbacks.schedule import CosineSchedule, TorchSchedule
from audiotrain.training.optimizers import make_optimizer
from audiotrain.training.training_state import check_optimizer_state
from audiotrain.utils.errors import UserError

SCHEDULERS = "torch.optim.lr_scheduler"


class SignDescent(torch.optim.Optimizer):
    """As a researcher might write one: no closure, state of any type, and a setting that it changes itself."""

    def __init__(self, params, lr, shrink=0.9):
        super().__init__(params, {"lr": lr, "shrink": shrink, "scale": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["scale"] *= group["shrink"]
            for weight in filter(lambda weight: weight.grad is not None, group["params"]):
                norms = self.state[weight].setdefault("norms", [])
                norms.append(float(weight.grad.norm()))
                weight -= group["lr"] * group["scale"] * min(norms) * weight.grad.sign()


class NeedsClosure(torch.optim.SGD):
    def step(self, closure=None):
        assert closure, "It requires a closure"


class TakesOnlyTensors(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__([weight for weight in params if weight.requires_grad], lr)


class KeepsAnObject(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "rule": lambda gradient: gradient})


@cache
def composition():
    return Composition(["optim.lr=0.01"])


def settings_of(target, **arguments):
    values = {f"optim.{name}": value for name, value in arguments.items()}
    return composition().with_values(values | {"optim._target_": target}).settings


def new_weights(rows=5):
    generator = torch.Generator().manual_seed(0)
    shapes = {"lm.blocks.0.weight": (40, 6), "table": (rows, 6), "bias": (6,)}
    return {name: nn.Parameter(torch.randn(shape, generator=generator)) for name, shape in shapes.items()}


def take_steps(optimizer, weights, count):
    for _ in range(count):
        optimizer.zero_grad()
        optimizer.step(closure=lambda: sum(weight.sin().sum() for weight in weights.values()).backward())


@pytest.mark.parametrize(
    ("target", "arguments", "moments"),
    [
        ("torch.optim.SGD", {}, 0),
        ("torch.optim.SGD", {"momentum": 0.9, "weight_decay": 0.1}, 1),
        ("torch.optim.RMSprop", {"centered": True}, 2),
        ("torch.optim.NAdam", {"betas": [0, 0.9]}, 2),
        ("torch.optim.Adafactor", {}, 0),
        ("audiotrain.training.optimizers.Muon", {"momentum": 0.5}, 1),
        (f"{__name__}.SignDescent", {}, 0),
    ],
)
def test_any_optimizer_is_measured_resumes_exactly_and_takes_a_grown_table(target, arguments, moments):
    settings = settings_of(target, **arguments)
    unbroken = new_weights()
    optimizer = make_optimizer(settings, unbroken)
    take_steps(optimizer, unbroken, 2)
    stored, resumed = copy.deepcopy((optimizer.state_dict(), unbroken))
    take_steps(optimizer, unbroken, 2)

    check_optimizer_state(stored, resumed, settings)
    for weights in (resumed, new_weights(rows=7)):
        optimizer = make_optimizer(settings, weights)
        optimizer.load_state_dict(copy.deepcopy(stored))
        take_steps(optimizer, weights, 2)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert not torch.equal(resumed["bias"], new_weights()["bias"])
    assert optimizers.state_bytes(settings, unbroken) // sum(weight.nbytes for weight in unbroken.values()) == moments


def test_a_new_argument_that_needs_more_state_is_not_called_damage():
    weights = new_weights()
    settings = settings_of("torch.optim.RMSprop")
    optimizer = make_optimizer(settings, weights)
    take_steps(optimizer, weights, 1)
    stored = optimizer.state_dict()
    with pytest.raises(UserError, match=r"new optim\.momentum, the optimizer needs momentum_buffer"):
        check_optimizer_state(stored, weights, settings_of("torch.optim.RMSprop", momentum=0.9))
    del stored["state"][0]["square_avg"]
    with pytest.raises(ValueError, match="not what the optimizer keeps"):
        check_optimizer_state(stored, weights, settings)


@pytest.mark.parametrize(
    ("target", "arguments", "words"),
    [
        ("torch.optim.SGD", {"momentun": 0.9}, "Did you mean optim.momentum"),
        ("torch.optim.SGD", {"momentum": -1}, "Invalid momentum"),
        ("torch.nn.Linear", {}, "subclass of torch.optim.Optimizer"),
        ("torch.optim.LBFGS", {}, "needs a closure"),
        ("torch.optim.SparseAdam", {}, "dense gradients"),
        (f"{__name__}.NeedsClosure", {}, "needs a closure"),
        (f"{__name__}.TakesOnlyTensors", {}, "parameter groups"),
        (f"{__name__}.KeepsAnObject", {}, "could not be resumed"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_before_training(target, arguments, words):
    settings = settings_of(target, **arguments)
    with pytest.raises(UserError, match=words):
        optimizers.check_optimizer_arguments(settings)
        optimizers.check_optimizer(settings, new_weights())


def test_fsdp_refuses_an_optimizer_that_is_not_known_to_work_on_shards():
    for target in ("torch.optim.Adafactor", f"{__name__}.SignDescent"):
        settings = composition().with_values({"optim._target_": target, "fsdp.use": True}).settings
        with pytest.raises(UserError, match="not known to work on shards"):
            optimizers.check_optimizer(settings, new_weights())


def test_a_run_names_its_optimizer_and_scheduler_and_resumes_exactly(train):
    choices = ("optim._target_=torch.optim.SGD", "optim.momentum=0.9", "optim.lr=0.1", "schedule=one_cycle")
    choices += ("schedule.cycle_momentum=true", "optim.steps=6", "dataset.micro_batch_size=2")
    assert f"torch.optim.SGD at 0.1, scheduled by {SCHEDULERS}.OneCycleLR" in train(*choices, run="unbroken")
    train(*choices, "trainer.max_steps=3")
    train(*choices)
    assert_same_weights("unbroken", "run")
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
    for _, rate in metrics("run", "lr"):
        assert rate == optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()

    printed = train(*choices, "optim.steps=7", "optim.weight_decay=0.5", "losses.ce.weight=2")
    assert "changed optim.weight_decay: None -> 0.5" in printed
    assert "changed losses.ce.weight: None -> 2" in printed
    groups = checkpoint("run")["optimizer_states"][0]["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.5, 0]


def test_resuming_refuses_another_class_or_pattern(cli, songs, trained):
    changes = ["optim._target_=torch.optim.SGD", "losses.z._target_=audiotrain.Loss"]
    changes += ["solver._target_=own_solvers.Masked"]
    changes += ["model.attention._target_=audiotrain.nn.Attention", "model.attention.start=1"]
    changes += [
        "conditioners.x._target_=torch.nn.Module",
        "conditioners.x.size=1",
        "codebooks_pattern.modeling=parallel",
    ]
    free = ["conditioners.x.dropout=0.5", "losses.z.weight=2", "optim.momentum=0.5", "solver.share=0.1"]
    printed = cli(*small(songs)["overrides"], f"resume_from={trained}", *changes, *free, code=2)
    refused = {line.split()[0].rstrip(":") for line in printed.splitlines() if " -> " in line}
    assert refused == {"optim.optimizer", *(change.partition("=")[0] for change in changes)}


def test_reduce_on_plateau_follows_validation_and_resumes_exactly(train):
    choices = (
        "schedule=plateau",
        "schedule.patience=0",
        "schedule.threshold=0.9",
        "valid.every_steps=2",
        "optim.steps=7",
    )
    train(*choices, "trainer.max_steps=3")
    train(*choices)
    assert [rate for _, rate in metrics("run", "lr")] == [6e-3] * 4 + [3e-3] * 2 + [1.5e-3]


class TwoOptimizers(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.weights = nn.ParameterList(torch.ones(1) for _ in range(3))
        self.rates = []

    def configure_optimizers(self):
        first, second, third = self.weights
        return torch.optim.SGD([{"params": [first], "lr": 0.1}, {"params": [second]}], 1), torch.optim.SGD([third], 2)

    def training_step(self, batch):
        self.rates.append([group["lr"] for optimizer in self.trainer.optimizers for group in optimizer.param_groups])
        self.optimizers()[0].step()

    def log_metrics(self, metrics):
        self.log_dict(metrics)


def rates_under(schedule, steps, resume=False):
    solver = TwoOptimizers()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, callbacks=[schedule], **quiet)
    trainer.fit(solver, range(100), ckpt_path="saved.ckpt" if resume else None)
    if not resume:
        trainer.save_checkpoint("saved.ckpt")
    return solver.rates


def test_the_cosine_schedules_every_optimizer_and_keeps_each_groups_relative_rate():
    assert rates_under(CosineSchedule(lr=1, steps=10, warmup=2), 2) == [[0.05, 0.5, 1], [0.1, 1, 2]]


def test_nested_schedulers_resume_and_take_changed_arguments():
    def schedule(gamma):
        warmup = {"_target_": f"{SCHEDULERS}.LinearLR", "start_factor": 0.5, "total_iters": 1}
        decay = {"_target_": f"{SCHEDULERS}.ExponentialLR", "gamma": gamma}
        return TorchSchedule(
            {"_target_": f"{SCHEDULERS}.SequentialLR", "schedulers": [warmup, decay], "milestones": [1]}, 0
        )

    assert [rates[2] for rates in rates_under(schedule(0.5), 3)] == [1, 2, 1]
    assert [rates[2] for rates in rates_under(schedule(0.5), 5, resume=True)] == [0.5, 0.25]
    assert [rates[2] for rates in rates_under(schedule(0.25), 4, resume=True)] == [2 * 0.25**2]


def test_a_schedule_that_cannot_work_is_explained(songs):
    with pytest.raises(UserError, match=r"valid\.every_steps=0"):
        audiotrain.build(**small(songs, schedule="plateau", valid__every_steps=0))
    too_short = TorchSchedule({"_target_": f"{SCHEDULERS}.OneCycleLR", "max_lr": 1, "total_steps": 2}, 0)
    with pytest.raises(UserError, match="as long as the run"):
        rates_under(too_short, 5)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["fsdp.use=false", "fsdp.use=true"])
def test_a_torch_optimizer_and_scheduler_resume_on_two_ranks(train, sharding):
    choices = ("optim=sgd", "schedule=one_cycle")
    train(*choices, run="one_rank")
    train(*choices, "trainer.max_steps=2")
    train(*choices, "trainer.devices=2", sharding)
    assert_same_weights("one_rank", "run", tolerance=1e-5)


def test_a_users_optimizer_trains_and_resumes_a_lora(train, trained):
    choices = (f"init_from={trained}", "lora.rank=2", f"optim._target_={__name__}.SignDescent", "optim.shrink=0.5")
    train(*choices, run="unbroken")
    train(*choices, "trainer.max_steps=2")
    train(*choices)
    assert_same_weights("unbroken", "run")
