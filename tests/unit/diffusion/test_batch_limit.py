import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout.diffusion.loop.batch_limit import BatchLimit

CPU = torch.device("cpu")


@given(st.integers(1, 40), st.integers(1, 40), st.sets(st.integers(0, 39), max_size=3))
def test_each_item_is_done_once_or_fails_alone_and_the_size_that_fits_is_kept(count, room, bad):
    done, overflows, limit = [], [], BatchLimit(400)

    def work(batch):
        if len(batch) > room:
            overflows.append(len(batch))
            raise torch.OutOfMemoryError
        if bad & set(batch):
            raise ValueError("bad item")
        done.extend(batch)

    failed = dict(limit.run(work, range(count), 10, CPU))
    assert failed == dict.fromkeys(bad & set(range(count)), "ValueError('bad item')")
    assert done == [item for item in range(count) if item not in bad]
    assert (limit.tokens == 400) == (count <= room)
    assert limit.tokens >= 10 * room // 2

    overflows.clear()
    list(limit.run(work, range(count), 10, CPU))
    assert not overflows
    limit.reset()
    assert limit.tokens == 400


def test_without_isolating_faults_only_a_lack_of_memory_halves_a_batch():
    sizes, limit = [], BatchLimit(48)
    limit.isolates_faults = False

    def work(batch):
        sizes.append(len(batch))
        raise torch.OutOfMemoryError if len(batch) > 24 else ValueError("no compiler")

    assert dict(limit.run(work, range(48), 1, CPU)) == dict.fromkeys(range(48), "ValueError('no compiler')")
    assert sizes == [48, 24, 24]


def test_a_lost_device_is_not_tried_again(monkeypatch):
    attempts = []

    def fail(what):
        attempts.append(what)
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch.cpu, "synchronize", fail)
    with pytest.raises(RuntimeError, match="illegal memory"):
        list(BatchLimit(100).run(fail, range(8), 1, CPU))
    assert attempts == [range(8), CPU]
