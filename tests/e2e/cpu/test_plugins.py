"""The CPU plugins answer only where nothing else does, against vLLM's and vllm-omni's real resolvers."""

import pytest
import torch
import vllm.platforms
import vllm_omni.platforms

from omni_rollout.cpu import detect


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_without_an_accelerator_they_are_chosen():
    assert vllm.platforms.resolve_current_platform_cls_qualname().startswith("omni_rollout.cpu.")
    assert vllm_omni.platforms.resolve_current_omni_platform_cls_qualname().startswith("omni_rollout.cpu.")


def test_beside_an_accelerator_they_stay_out_of_the_way(monkeypatch):
    monkeypatch.setitem(vllm.platforms.builtin_platform_plugins, "cuda", lambda: "the.CudaPlatform")
    monkeypatch.setitem(vllm_omni.platforms.builtin_omni_platform_plugins, "cuda", lambda: "the.CudaOmniPlatform")
    assert vllm.platforms.resolve_current_platform_cls_qualname() == "the.CudaPlatform"
    assert vllm_omni.platforms.resolve_current_omni_platform_cls_qualname() == "the.CudaOmniPlatform"


def test_beside_another_plugin_they_stay_out_of_the_way(tmp_path, monkeypatch):
    (tmp_path / "other_chip.py").write_text("def probe(): return 'other.Platform'")
    info = tmp_path / "other_chip-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: other-chip\nVersion: 1\n")
    groups = "vllm.platform_plugins", "vllm_omni.platform_plugins"
    (info / "entry_points.txt").write_text("".join(f"[{group}]\nother = other_chip:probe\n" for group in groups))
    # Resolved before the other plugin appears, since the choice is kept for the whole process.
    assert vllm.platforms.current_platform.device_type
    monkeypatch.syspath_prepend(tmp_path)
    assert (detect.vllm_platform(), detect.omni_platform()) == (None, None)
