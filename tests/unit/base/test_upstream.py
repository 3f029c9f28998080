from types import SimpleNamespace

import pytest

from omni_rollout import EngineError, InputError
from omni_rollout.base import upstream


@pytest.fixture
def install(monkeypatch):
    def install(vllm, omni):
        monkeypatch.setattr(upstream, "installed", {"vllm": vllm, "vllm-omni": omni}.get)
        upstream.release.cache_clear()

    yield install
    upstream.release.cache_clear()


@pytest.mark.parametrize(
    ("vllm", "omni", "fault"),
    [
        ("0.27.0", "0.27.0rc1", None),
        ("0.27.0", "0.26.1.dev40+g4444856", None),
        ("0.32.0", "0.32.0rc1", None),
        ("0.33.0", "0.32.0rc1", None),
        ("0.33.0", "0.30.0", "does not go with"),
        ("0.26.0", "0.26.0", "oldest that works"),
        ("0.30.0", "0.28.0", "does not go with"),
        ("0.30.0", None, "omni-rollout[engine]"),
    ],
)
def test_a_pair_that_cannot_work_is_named(install, vllm, omni, fault):
    install(vllm, omni)
    assert upstream.fault() is None if fault is None else fault in upstream.fault()


def test_what_an_older_release_lacks_is_refused_with_the_version_that_has_it(install):
    install("0.28.0", "0.28.0")
    upstream.require("QwenImagePipeline", "model")
    with pytest.raises(InputError, match=r"model: MiniMaxH3Pipeline needs .* 0\.30 or later, and this has 0\.28\.0"):
        upstream.require("MiniMaxH3Pipeline", "model")


def test_a_newer_release_is_tried_and_said_to_be_untested(install):
    install("0.32.0", "0.32.0rc1")
    assert upstream.untested() is None
    install("0.41.0", "0.41.0")
    assert (upstream.fault(), upstream.serves("An autoregressive policy")) == (None, True)
    assert "0.41.0 is untested" in upstream.untested()


def test_a_patch_whose_target_has_gone_fails():
    with pytest.raises(EngineError, match="has no interval to patch"):
        upstream.patch(SimpleNamespace(), "interval", 1)


def test_a_shared_patch_ends_with_its_last_holder_in_any_order():
    owner = SimpleNamespace(interval=1)
    shared = upstream.SharedPatch(lambda: upstream.patched(owner, "interval", 20))
    holders = [shared.held(), shared.held()]
    for holder in holders:
        holder.__enter__()
    seen = [holder.__exit__(None, None, None) or owner.interval for holder in holders]
    assert seen == [20, 1]
