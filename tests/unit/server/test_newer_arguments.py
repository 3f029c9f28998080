"""What a newer verl may send."""

import time

import pytest
import torch

from omni_rollout import InputError
from omni_rollout.server.blocking import BlockingServer
from tests.unit.server.stub_engine import stub_engines


@pytest.fixture
def server():
    with stub_engines(), BlockingServer({}, {"path": "any"}) as server:
        yield server


def test_a_session_id_is_served_in_silence(server, caplog):
    assert server.generate(request_id="a", session_id="b").stop_reason == "completed"
    assert "session_id" not in caplog.text


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("generate", {"request_id": "a"}),
        ("abort_request", {"request_id": "a"}),
        ("set_global_steps", {"global_steps": 1}),
        *((name, {}) for name in ("abort_all_requests", "resume_generation", "wait_for_requests_to_drain")),
        *((name, {}) for name in ("sleep", "wake_up", "clear_kv_cache", "resume_kv_cache")),
    ],
)
def test_a_new_plain_argument_gets_one_warning(server, caplog, method, arguments):
    for value in (2, "a text", {"region": "west"}):
        getattr(server, method)(**arguments, from_next_month=value)
    assert caplog.text.count("'from_next_month'") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"latents": torch.zeros(2)}, "latents: unknown argument"),
        ({"suffix": [1, 2]}, "suffix: unknown argument"),
        ({"control": {"depth": torch.zeros(2)}}, "control: unknown argument"),
        ({"image_url": "cat.png"}, "image_url: unknown argument"),
        ({"negative_prompt": "blurry"}, "did you mean 'negative_prompt_ids'"),
        ({"priorty": 1}, "did you mean 'priority'"),
        ({"seed": 1}, "seed: .*put it in sampling_params"),
    ],
)
def test_what_could_be_an_input_or_a_misspelling_is_refused(server, arguments, message):
    for method in (server.generate, server.generate_group):
        with pytest.raises(InputError, match=message):
            method(request_id="a", **arguments)


def test_abort_only_ends_what_runs_and_leaves_the_gate_open(server):
    running = server.submit("generate", request_id="long", sampling_params={"steps": 10**9})
    while not server.get_status()["running"]:
        time.sleep(0.001)
    assert server.abort_all_requests(abort_only=True)["request_ids"] == ["long"]
    assert (running.result().stop_reason, server.get_status()["state"]) == ("aborted", "serving")
    assert server.generate(request_id="next").stop_reason == "completed"
