"""Groups on replicas, through verl's own balancer."""

import asyncio
import itertools
import sys
from collections import Counter, defaultdict
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image

from omni_rollout.verl.balancer import GroupBalancer, NamesGroups, group_id
from omni_rollout.verl.group_order import train_group_by_group
from omni_rollout.verl.placement import GroupPlacement, StepShape
from omni_rollout.verl.routing import step_shape

VALIDATION = {"pipeline": {}, "seed": 42}


def balancer(replicas, shape):
    return GroupBalancer(dict.fromkeys(map(str, range(replicas))), shape)


def sample(prompt, step=1, **more):
    return {"prompt_ids": [prompt], "sampling_params": {"global_steps": step, "logprobs": True}, **more}


def send(to, prompts, step=1):
    """The replicas of each prompt's samples."""
    places = defaultdict(Counter)
    for prompt in prompts:
        places[prompt][to.acquire_server(group_id(sample(prompt, step), VALIDATION))[0]] += 1
    return places


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 4), st.integers(1, 4), st.randoms())
def test_in_any_order_of_arrival_the_load_is_even_and_groups_are_cut_as_little_as_can_be(
    groups, replicas, units, unit, random
):
    to, size = balancer(replicas, StepShape(groups, units * unit, unit)), units * unit
    for step in range(2):
        random.shuffle(prompts := list(range(groups)) * size)
        places = send(to, prompts, step)
        loads, pieces = sum(places.values(), Counter()), [n for own in places.values() for n in own.values()]
        assert all(piece % unit == 0 for piece in pieces)
        assert len(loads) == min(replicas, groups * units)
        assert sum(len(own) == 1 for own in places.values()) >= groups - groups % replicas
        assert len(pieces) <= -(-groups // replicas) * replicas
        assert max(loads.values()) <= -(-groups // replicas) * size
        for replica in loads.elements():
            to.release_server(replica)


@pytest.mark.parametrize(
    ("shape", "replicas", "pieces", "busiest"),
    [
        (StepShape(32, 16), 8, {16: 32}, 64),
        (StepShape(32, 16), 64, {8: 64}, 8),
        (StepShape(32, 16, 16), 64, {16: 32}, 16),
        (StepShape(32, 16, 4), 64, {8: 64}, 8),
        (StepShape(32, 16), 24, {16: 24, 6: 8, 5: 16}, 22),
        (StepShape(2, 8, 16), 4, {8: 2}, 8),
        (StepShape(1, 10, 4), 4, {4: 1, 6: 1}, 6),
    ],
)
def test_known_steps(shape, replicas, pieces, busiest):
    places = send(balancer(replicas, shape), list(range(shape.groups)) * shape.samples)
    assert Counter(n for own in places.values() for n in own.values()) == pieces
    assert max(sum(places.values(), Counter()).values()) == busiest


def test_a_prompt_that_comes_twice_in_a_step_is_two_groups():
    assert send(balancer(2, StepShape(2, 4)), [7] * 8)[7] == {"0": 4, "1": 4}


def test_replicas_may_come_and_go_in_the_middle_of_a_group():
    to = balancer(2, StepShape(6, 4))
    [first] = send(to, [1, 1])[1]
    to.remove_servers([first])
    assert send(to, [1, 1])[1] == {str(1 - int(first)): 2}
    to.add_servers({"new": None})
    assert send(to, [2] * 4)[2] == {"new": 4}
    to.remove_servers(to.get_all_servers())
    with pytest.raises(RuntimeError, match="No available servers"):
        send(to, [3])


@given(st.integers(2, 5), st.integers(1, 3), st.randoms())
def test_groups_stay_whole_wherever_their_samples_are_when_a_replica_is_lost(replicas, groups_each, random):
    shape = StepShape(replicas * groups_each, 4, 4)
    placement, in_flight, placed = GroupPlacement(shape), dict.fromkeys(map(str, range(replicas)), 0), []
    unsent = [str(prompt) for prompt in range(shape.groups)] * shape.samples

    def send_some(count):
        for _ in range(min(count, len(unsent))):
            prompt = unsent.pop(random.randrange(len(unsent)))
            placed.append((prompt, replica := placement.place("1", prompt, in_flight)))
            in_flight[replica] += 1

    send_some(random.randint(1, len(unsent)))
    del in_flight["0"]
    for prompt, replica in [each for each in placed if each[1] == "0"]:
        placed.remove((prompt, replica))
        placement.take_back("1", prompt, replica)
        unsent.append(prompt)
        send_some(random.randrange(3))
    send_some(len(unsent))
    assert list(Counter(placed).values()) == [4] * shape.groups

    # Nothing is left over for a later group of the same prompt to join.
    assert placement.place("1", "0", dict.fromkeys(in_flight, 1) | {"idle": 0}) == "idle"


def test_an_agent_loop_whose_samples_all_differ_is_spread_evenly():
    assert sum(send(balancer(4, StepShape(4, 16)), range(64)).values(), Counter()) == dict.fromkeys("0123", 16)


def test_any_other_id_sticks_as_it_does_in_verl():
    to = balancer(4, StepShape(4, 2))
    assert len({to.acquire_server(name)[0] for name in "abcd"}) == 4
    assert len({to.acquire_server("a")[0] for _ in range(9)}) == 1


def test_a_group_is_one_step_one_text_and_one_set_of_images():
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    unlike = [sample(1), sample(2), sample(1, step=2), sample(1, image_data=[red]), sample(1, image_data=[blue])]
    assert len({group_id(each, VALIDATION) for each in unlike}) == len(unlike)
    assert group_id(sample(1, image_data=[red.copy()]), VALIDATION) == group_id(unlike[3], VALIDATION)


@pytest.mark.parametrize(("seed", "step"), [*itertools.product((42, None), ({}, {"global_steps": 3}))])
def test_validation_keeps_its_own_id_and_training_gets_its_groups(seed, step):
    class Client:
        config = SimpleNamespace(actor_rollout_ref=OmegaConf.create({"rollout": {"val_kwargs": VALIDATION}}))

        async def generate(self, request_id, **_):
            return request_id

    client = type("Client", (NamesGroups, Client), {})()
    client.config.actor_rollout_ref.rollout.val_kwargs.seed = seed

    def sent_as(**settings):
        return asyncio.run(client.generate(request_id="own", prompt_ids=[1], sampling_params=settings | step))

    assert sent_as(seed=seed, logprobs=False) == "own"
    assert sent_as(logprobs=False) == sent_as(seed=1_000_003, logprobs=True) != "own"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, StepShape(32, 16)),
        ({"engine_kwargs": {"omni_rollout": {"exact_batch": 8}}}, StepShape(32, 16, 8)),
        *(({key: value}, None) for key, value in {"name": "vllm_omni", "n": 1, "router_config_path": "a"}.items()),
        ({"val_kwargs": {"n": 1}}, None),
    ],
)
def test_only_our_diffusion_groups_are_placed(changes, expected):
    rollout = {"name": "omni_rollout", "n": 16, "val_kwargs": VALIDATION} | changes
    config = OmegaConf.create({"data": {"train_batch_size": 32}, "actor_rollout_ref": {"rollout": rollout}})
    assert step_shape(config) == expected


def test_the_v1_trainer_gets_its_samples_group_by_group(monkeypatch):
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

    keys = ["b-1_0_0", "a-2_10_0", "b-1_1_0", "a-2_2_0"]
    monkeypatch.setattr(ReplayBuffer, "sample", lambda self: (SimpleNamespace(keys=keys, tags=[0, 1, 2, 3]), {"x": 1}))
    train_group_by_group.__wrapped__()
    batch, metrics = ReplayBuffer.sample(None)
    assert ([key[0] for key in batch.keys], [keys[tag] for tag in batch.tags], metrics) == (
        [*"aabb"],
        batch.keys,
        {"x": 1},
    )


def test_the_work_for_each_sample_does_not_grow_with_the_groups_that_are_open():
    def lines_run(groups):
        to, prompts = balancer(8, StepShape(groups, 4)), list(range(groups)) * 4
        Random(0).shuffle(prompts)
        count = itertools.count()

        def trace(*_):
            next(count)
            return trace

        sys.settrace(trace)
        try:
            send(to, prompts)
        finally:
            sys.settrace(None)
        return next(count) / groups

    assert lines_run(1024) < 1.1 * lines_run(64)
