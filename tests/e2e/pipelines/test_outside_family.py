"""A family from another package, with a setting, an audio track and a field that this project has never heard of."""

import pytest
import torch
from pydantic import NonNegativeFloat

from omni_rollout import InputError, ReplayCheck, load_rollouts
from omni_rollout.files.folder import FolderWriter, Group
from omni_rollout.files.prompts import PromptRow
from omni_rollout.files.recipes import load_recipe
from omni_rollout.http.wire import pack, unpack
from omni_rollout.pipelines.families.qwen_image import QwenImage
from omni_rollout.pipelines.registry import read_settings
from omni_rollout.sampling.settings import SamplingSettings
from omni_rollout.server.blocking import BlockingServer
from tests.e2e.support import LONG, assert_same_sample, generate_together, request, start_and_step


class HummingSettings(SamplingSettings):
    loudness: NonNegativeFloat = 1.0


class Humming(QwenImage):
    settings_class = HummingSettings

    def predict(self, transformer, latents, timesteps, batch, settings):
        return super().predict(transformer, latents, timesteps, batch, settings) + settings.loudness / 10

    def decode_extras(self, latents, settings):
        return {"audio": settings.loudness * latents.mean(dim=2).sin()}

    def extra_fields(self, prompt, settings):
        return {"sample_rate": 16_000, "tuning": torch.tensor([440.0])}


@pytest.fixture(scope="module")
def server(tiny_qwen, tmp_path_factory):
    info = tmp_path_factory.mktemp("site") / "humming-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: humming\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[omni_rollout.families]\nHummingPipeline = {__name__}:Humming\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(info.parent)
        rollout = load_recipe(None, ["dtype=float32", "loudness=2"])["rollout"]
        with BlockingServer(rollout, {"path": tiny_qwen, "architecture": "HummingPipeline"}) as server:
            yield server


def test_its_key_is_checked_and_keeps_unlike_requests_apart(server, tiny_qwen):
    shared = {"output_type": "both", "share_start": True, "sde_window_size": 1, "sde_window_range": (2, 3)}
    requests = [request(server, loudness=loudness, **shared) for loudness in (None, 0.5)]
    check = ReplayCheck(tiny_qwen, architecture="HummingPipeline")
    for output, sent, loudness in zip(generate_together(server, requests), requests, (2, 0.5), strict=True):
        fields = output.extra_fields
        assert (output.settings["loudness"], fields["sample_rate"]) == (loudness, 16_000)
        torch.testing.assert_close(fields["audio"], loudness * fields["latents_clean"].mean(dim=1).sin())
        assert check(output, **sent).cause is None
    for bad, message in (({"loudness": -1}, "loudness: .*greater than"), ({"loudnes": 1}, "did you mean 'loudness'")):
        with pytest.raises(InputError, match=message):
            server.generate(**request(server, **bad))
    assert read_settings({"loudness": 3, "height": 64}, None).height == 64


def test_its_outputs_travel_in_a_group_over_http_and_into_a_folder(server, tmp_path):
    sent = request(server)
    group = server.generate_group(**sent, n=2)
    assert ("tuning" in group.shared_fields, "audio" in group.shared_fields) == (True, False)
    with FolderWriter(tmp_path, {}) as writer:
        writer.write(Group(0, PromptRow("a red fox"), sent, unpack(*pack(group.samples()))))
    for seed, stored in enumerate(load_rollouts(tmp_path)[0].samples, 1):
        alone = server.generate(**request(server, seed=seed))
        for name in ("audio", "tuning", "sample_rate"):
            torch.testing.assert_close(stored.extra_fields[name], alone.extra_fields[name], atol=1e-4, rtol=0)


def test_a_partial_state_keeps_its_key(server):
    sent = request(server, loudness=0.5, **LONG)
    running = start_and_step(server, sent)
    server.cancel()
    server.resume()
    resumed = server.generate(**request(server), resume_from=running.result().partial)
    assert_same_sample(resumed, server.generate(**sent))
