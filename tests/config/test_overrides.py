from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from audiotrain.config.compose import compose_settings
from audiotrain.config.overrides import as_overrides
from audiotrain.utils.errors import UserError

PIECES = [*",'\"\\[]{}=:#~!&*$ \n\t歌é😀a1", "${", "${seed}", "null", "true", "1e3", "???", "\x85"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=6
)


@pytest.mark.slow
@settings(max_examples=30)
@example("???", ["???", "null"], ["???", "", "\\${a}\\"])
@given(TEXTS, st.lists(TEXTS, max_size=4), VALUES)
def test_any_value_arrives_unchanged(text, prompts, value):
    values = {"compression_model_checkpoint": text, "run_dir": text, "speech.language": text}
    values |= {"generate.prompts": prompts, "solver._target_": "my.Solver", "solver.note": value}
    composed = compose_settings(as_overrides(overrides=values))
    assert composed.codec["checkpoint"] == composed.run_dir == composed.speech.language == text
    assert composed.generate.prompts == prompts
    assert repr(composed.solver["note"]) == repr(value)


def test_groups_paths_and_nested_dicts_compose():
    folders = [Path("a, b"), Path("demo")]
    for folder in folders:
        folder.mkdir()
    values = {"model": "tiny", "optim": {"adam": {"betas": (0.5, 0.6)}, "max_norm": None}, "cache.path": Path("c=1")}
    composed = compose_settings(as_overrides("musicgen/mini", folders, values))
    assert composed.datasource.train == ["a, b", "./demo"]
    assert (composed.transformer_lm.dim, composed.cache.path) == (256, "c=1")
    assert (composed.optim.adam.betas, composed.optim.max_norm) == ([0.5, 0.6], None)


def test_strings_pass_as_on_the_command_line():
    assert as_overrides("tts", "demo", ["seed=1"]) == ["solver=tts", "dset=demo", "seed=1"]


@pytest.mark.parametrize("overrides", ["seed=1", [1], {"seed": object()}, {"run_dir": 3}])
def test_what_is_no_setting_is_refused(overrides):
    with pytest.raises(UserError):
        as_overrides(overrides=overrides)
