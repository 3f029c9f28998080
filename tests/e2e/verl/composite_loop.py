"""verl-omni's composite agent loop on a real engine. It has no trainer for dual GRPO. Run this in its environment."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from hydra import compose, initialize_config_module
from transformers import Qwen2_5_VLForConditionalGeneration

from omni_rollout import RolloutServer
from omni_rollout.pipelines.shared.qwen_templates import GENERATE_INSTRUCTION
from omni_rollout.tiny.build import build_tiny_model


def chats(texts):
    return np.array(
        [[{"role": "system", "content": GENERATE_INSTRUCTION}, {"role": "user", "content": x}] for x in texts]
    )


async def main(folder):
    from verl import DataProto
    from verl.utils.config import omega_conf_to_dataclass
    from verl_omni.agent_loop import CompositeAgentLoopWorker

    from omni_rollout.verl.settings import server_config

    own = [f"model.path={folder}", f"model.tokenizer_path={folder}/tokenizer", "model.attn_backend=native"]
    own += [f"rollout.{x}" for x in ("pipeline.height=64", "pipeline.width=64", "rollout_attn_backend=TORCH_SDPA")]
    own += [f"rollout.{x}" for x in ("dtype=float32", "llm_calculate_log_probs=true", "max_new_tokens=5")]
    own += [f"rollout.{x}" for x in ("temperature=0.8", "top_k=-1", "top_p=1", "tensor_model_parallel_size=1")]
    overrides = ["hydra.searchpath=[pkg://omni_rollout]", "+configs=qwen_image_dual_grpo"]
    with initialize_config_module("verl_omni.trainer.config", version_base=None):
        config = compose("diffusion_trainer", [*overrides, *(f"actor_rollout_ref.{x}" for x in own)])
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    server = RolloutServer(server_config(omega_conf_to_dataclass(rollout), "standalone", model), model)
    await server.launch_server()
    try:
        client = SimpleNamespace(generate=server.generate)
        texts = {"raw_prompt": chats(["a fox", "two boats"] * 2), "raw_negative_prompt": chats([" "] * 4)}
        sent = DataProto(non_tensor_batch=texts, meta_info={"global_steps": 1})
        result = await CompositeAgentLoopWorker(config, client).generate_sequences(sent)
    finally:
        await server.shutdown()
    batch, encoder = result.batch, Qwen2_5_VLForConditionalGeneration.from_pretrained(folder / "text_encoder")
    assert (batch["responses"].shape, batch["rollout_log_probs"].shape) == ((4, 3, 64, 64), (4, 2))
    assert len(result.non_tensor_batch["text_encoder_responses"]) == 4
    for row in batch:
        prompt, kept = row["prompts"][row["attention_mask"].flatten().bool()], row["llm_response_mask"].bool()
        logits = encoder(torch.cat([prompt, row["llm_response_ids"][kept]])[None]).logits[0, len(prompt) - 1 : -1]
        gap = ((logits / 0.8).log_softmax(1) - row["rollout_llm_log_probs"][kept]).abs().max().item()
        print(f"a response's log-probs are within {gap:.1e} of transformers'")
        assert gap < 1e-4


if __name__ == "__main__":
    asyncio.run(main(build_tiny_model("qwen-image", Path(sys.argv[1]))))
