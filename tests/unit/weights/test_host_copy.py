from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from omni_rollout.base.errors import EngineError
from omni_rollout.weights import host_copy
from omni_rollout.weights.host_copy import ALIGNMENT, HostCopy

CPU = torch.device("cpu")


def weights():
    torch.manual_seed(0)
    convolution = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    tensors = [torch.randn(3).bfloat16(), convolution, torch.randn(5, 7).T, torch.randn(()), torch.randn(0, 2)]
    return [nn.Parameter(tensor) for tensor in tensors]


@pytest.mark.parametrize("in_memory", [True, False])
@given(st.lists(st.sampled_from(["leave", "return", 0, 1, 2]), max_size=12))
def test_weights_come_back_as_they_left_and_only_written_ones_are_copied(in_memory, actions):
    held, wanted = weights(), weights()
    copy, stale, copied = HostCopy([*held, held[0]], CPU, in_memory), {0, 1, 2, 3}, 0
    assert 0 <= copy.nbytes - sum(x.nbytes for x in held) < ALIGNMENT * len(held)
    for action in [*actions, "return"]:
        if action == "leave":
            copy.leave_device()
            copied, stale = copied + sum(wanted[index].nbytes for index in stale), set()
            assert not any(x.nbytes for x in held)
        elif action == "return":
            copy.return_to_device()
            torch.testing.assert_close(held, wanted, atol=0, rtol=0, check_stride=True)
        elif not copy.is_away:
            for tensors in (held, wanted):
                tensors[action].data += 1
            copy.mark_written([held[action]])
            stale.add(action)
        assert copy.copied_bytes == copied


def test_tensors_that_stay_on_the_host_lie_in_the_copy():
    held = weights()[:3]
    (copy := HostCopy(held, CPU, True)).replace_their_storage()
    torch.testing.assert_close(held, weights()[:3], atol=0, rtol=0, check_stride=True)
    assert {x.untyped_storage().nbytes() for x in held} == {copy.nbytes}


def test_a_gpus_copy_is_pinned_at_its_own_size_until_it_is_dropped(monkeypatch):
    pinned = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.update({address: size}) or 0,
        cudaHostUnregister=pinned.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    copy = HostCopy([torch.empty(3 * 2**10)], torch.device("cuda"), True)
    assert list(pinned.values()) == [12 * 2**10]
    del copy
    assert not pinned


def test_a_full_disk_is_named(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(host_copy.os, "posix_fallocate", full)
    with pytest.raises(EngineError, match="/var/tmp has no room"):
        HostCopy(weights(), CPU, False)
