import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import DiffusionOutput, GroupOutput

# Each has the same sum as the others.
LATENTS = torch.eye(3)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1, max_size=8), st.booleans())
def test_a_group_holds_each_prefix_and_each_common_tensor_once(paths, one_was_aborted):
    samples = [
        DiffusionOutput(
            torch.empty(0),
            extra_fields={"all_latents": LATENTS[path], "common": torch.ones(2), "own": torch.tensor(index)},
        )
        for index, path in enumerate(paths)
    ]
    samples += [DiffusionOutput(torch.empty(0), stop_reason="aborted")] * one_was_aborted
    group = GroupOutput.gather("a", samples)
    assert len(group.latents) == len({tuple(path[: end + 1]) for path in paths for end in range(len(path))})
    assert set(group.shared_fields) == ({"common"} if len(paths) > 1 else {"common", "own"})
    torch.testing.assert_close([s.extra_fields for s in group.samples()], [s.extra_fields for s in samples])


def test_gathering_compares_each_latent_about_once(monkeypatch):
    trajectories = torch.randn(1024, 3, 8, generator=torch.Generator().manual_seed(0))
    trajectories[:, 0] = 1
    comparisons, equal = [], torch.equal
    monkeypatch.setattr(torch, "equal", lambda *pair: comparisons.append(1) or equal(*pair))
    group = GroupOutput.gather("a", [DiffusionOutput(x[0], extra_fields={"all_latents": x}) for x in trajectories])
    assert len(group.latents) == 1 + 2 * 1024
    assert len(comparisons) < 1100
