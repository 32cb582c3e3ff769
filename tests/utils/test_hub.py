import pytest
from huggingface_hub import utils as hub
from transformers import EncodecModel
from transformers.utils import logging

from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import load_pretrained, transformers_quieted


def output_settings():
    return logging.get_verbosity(), logging.is_progress_bar_enabled(), hub.are_progress_bars_disabled()


@pytest.mark.parametrize("switch_hub_bars", [hub.enable_progress_bars, hub.disable_progress_bars])
def test_transformers_is_quiet_only_for_a_while_even_if_loading_fails(tmp_path, switch_hub_bars):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with transformers_quieted():  # To undo what this test sets.
        assert output_settings() == (logging.ERROR, False, True)
        logging.set_verbosity_info()
        logging.enable_progress_bar()
        switch_hub_bars()
        before = output_settings()
        with pytest.raises(UserError, match="holds a model of type t5, not encodec"):
            load_pretrained(EncodecModel, str(tmp_path), advice="")
        assert output_settings() == before
