"""What a program written against release 88bb2c5 is told, and that its calls still do their work."""

import pytest
import torch
from helpers import assert_same_weights, checkpoint, small

import audiotrain

OLD_TARGETS = [
    "transformer_lm._target_=audiotrain.model.transformer.TransformerConfig",
    "conditioners.description.builtin._target_=audiotrain.model.text_encoders.BuiltinEncoder.for_captions",
]


def test_a_moved_name_warns_at_the_callers_line_and_says_where_it_is_now():
    with pytest.warns(DeprecationWarning) as warned:
        from audiotrain.inference.storage import load_bundle
    assert load_bundle is audiotrain.load
    assert "Use audiotrain.jobs.loading.load" in str(warned[-1].message)
    assert warned[-1].filename == __file__


def test_a_name_that_never_existed_is_still_an_import_error():
    with pytest.raises(ImportError):
        from audiotrain.model.transformer import Nothing  # noqa: F401


def test_a_renamed_argument_and_attribute_still_work(trained):
    from audiotrain.data.sampler import evenly

    with pytest.warns(DeprecationWarning, match="limit"):
        assert len(evenly(list(range(10)), most=3)) == 3
    lm = audiotrain.load(trained).lm
    with pytest.warns(DeprecationWarning, match="padding_token"):
        assert lm.filler == lm.codebook_size


def test_the_released_delay_functions_shift_as_they_did():
    with pytest.warns(DeprecationWarning):
        from audiotrain.model.delay import delay, undelay
    tokens = torch.tensor([[[1, 2], [3, 4]]])
    assert delay(tokens, 9).tolist() == [[[1, 2, 9], [9, 3, 4]]]
    assert torch.equal(undelay(delay(tokens, 9)), tokens)


def test_old_targets_warn_train_the_same_model_and_may_be_dropped_on_resuming(train):
    train(run="plain")
    with pytest.warns(DeprecationWarning) as warned:
        train(*OLD_TARGETS, "trainer.max_steps=2")
    assert any("trained.BuiltinEncoder" in str(warning.message) for warning in warned)
    assert "resuming from step 2" in train()
    assert_same_weights("plain", "run")


def test_the_released_harness_fits_a_solver(songs):
    with pytest.warns(DeprecationWarning):
        from audiotrain.training.trainer import Harness
    job = audiotrain.build(**small(songs))
    harness = Harness({"accelerator": "cpu"}, job.callbacks, 4)
    harness.start_other_ranks()
    assert harness.fit(job.solver, None, 0, False, []) == 0
    assert checkpoint("run")["global_step"] == 4
