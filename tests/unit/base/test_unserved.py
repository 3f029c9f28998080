import json

import pytest

from omni_rollout import InputError
from omni_rollout.api.config import ServerConfig
from omni_rollout.pipelines.registry import family_class
from omni_rollout.verl.settings import server_config


@pytest.mark.parametrize(
    ("config", "title"),
    [
        ({"model_type": "minicpmo", "architectures": ["MiniCPMO"]}, "MiniCPM-o"),
        ({"model_type": "qwen3_tts", "architectures": ["Qwen3TTSForConditionalGeneration"]}, "Qwen3-TTS"),
    ],
)
def test_a_checkpoint_is_refused_by_name_before_its_code_is_asked_for(tmp_path, config, title):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"model_config.path: {title} is not served"):
        server_config({}, "hybrid", {"path": tmp_path, "hf_config_path": None})


def test_a_config_that_names_one_is_refused():
    with pytest.raises(InputError, match="MiniCPM-o is not served"):
        ServerConfig.read({"engine_kwargs": {"vllm_omni": {"pipeline_name": "minicpmo_4_5"}}}, {"path": "any"})
    with pytest.raises(InputError, match="OmniNFT is not served"):
        ServerConfig.read({}, {"path": "any", "algorithm": "omni_nft"})
    with pytest.raises(InputError, match="Boogu-Image Turbo"):
        family_class("BooguImageTurboPipeline")
