"""The groups optim, schedule and conditioner."""

from audiotrain.config.compose import compose_settings

GLOBAL = "# @package _global_\n"


def test_a_group_on_the_command_line_wins_over_the_solver_files_keys(user_file):
    keys = (
        "optim: {optimizer: muon, lr: 0.01}\nschedule: {lr_scheduler: cosine}\nconditioners: {description: {model: t5}}"
    )
    user_file("solver/mine", f"{GLOBAL}defaults: [musicgen, _self_]\n{keys}")
    settings = compose_settings(["optim=dadam", "+schedule=constant", "conditioner=builtin", "solver=mine"], "conf")
    assert (settings.optim.optimizer, settings.optim.lr, settings.schedule.lr_scheduler) == ("dadam", 1, None)
    assert settings.conditioners.description.model == "builtin"


def test_a_files_choice_wins_over_the_solver_below_it_and_loses_to_its_own_keys(user_file):
    defaults = "defaults: [musicgen/mini, _self_, {override /optim: sgd}, {override /schedule: one_cycle}]"
    user_file("solver/mine", f"{GLOBAL}{defaults}\noptim: {{momentum: 0.5, steps: 70}}")
    settings = compose_settings(["solver=mine"], "conf")
    assert (settings.optim.node(), settings.optim.lr) == ({"_target_": "torch.optim.SGD", "momentum": 0.5}, 0.1)
    assert (settings.schedule["max_lr"], settings.schedule["total_steps"]) == (0.1, 70)


def test_an_option_keeps_what_it_does_not_set_of_the_built_in_solvers_choice(user_file):
    user_file("optim/short", "steps: 7")
    user_file("solver/mine", f"{GLOBAL}defaults: [musicgen/mini, {{/optim: short}}, _self_]")
    settings = compose_settings(["solver=mine", "conditioner=melody"], "conf")
    assert (settings.optim.steps, settings.optim.optimizer) == (7, "muon")
    assert (settings.conditioners.melody.use, settings.conditioners.description.model) == (True, "builtin")


def test_a_fine_tune_demands_the_chosen_conditioner_and_pattern_and_leaves_the_rest_to_its_base():
    settings = compose_settings(["init_from=x", "conditioner=builtin", "codebooks_pattern.modeling=parallel"])
    assert settings.demanded() == {
        "conditioners.description.model": "builtin",
        "codebooks_pattern.modeling": "parallel",
    }
    assert settings.model["attention"] == {"_target_": None}
