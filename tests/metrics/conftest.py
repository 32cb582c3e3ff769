import pytest
import torch


@pytest.fixture(scope="session")
def clap_folder(tmp_path_factory):
    """CLAP's real architecture, narrow and with random weights."""
    import transformers as hf

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("clap")
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    audio = {"patch_embeds_hidden_size": 8, "hidden_size": 64, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    hf.ClapModel(hf.ClapConfig(text_config=text, audio_config=audio, projection_dim=8)).save_pretrained(folder)
    hf.ClapFeatureExtractor(truncation="rand_trunc").save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)
    return folder
