import json
import pickle
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from omni_rollout import EngineError, InputError, UnavailableError, push_weights
from omni_rollout.http.wire import pack, unpack
from tests.e2e.senders import leftovers
from tests.e2e.support import (
    LONG,
    Counts,
    add_lora,
    assert_same_sample,
    disturb,
    request,
    start_and_step,
    submit_together,
    wait_until,
)


def interrupted(server, sent):
    running = start_and_step(server, sent)
    assert server.cancel() == [sent["request_id"]]
    server.resume()
    return running.result()


def test_a_healthy_server_says_so(server):
    server.check_health()
    server.do_log_stats()
    assert server.get_status()["state"] == "serving"
    assert (server.is_running(), server.is_stopped(), server.errored()) == (True, False, False)
    assert (server.dead_error(), server.is_tracing_enabled()) == (None, False)


def test_a_workers_error_raises_and_the_server_goes_on(server):
    with pytest.raises(EngineError, match="no_such_method failed on rank 0"):
        server.collective_rpc("no_such_method")
    assert server.generate(**request(server)).stop_reason == "completed"


def test_profiling_writes_a_trace(server, tmp_path):
    server.start_profile(profile_dir=str(tmp_path), role="a trainer's own option")
    server.generate(**request(server, num_inference_steps=2))
    [path] = server.stop_profile()
    assert any(event["name"] == "aten::linear" for event in json.loads(Path(path).read_text())["traceEvents"])


def test_sleep_drains_first_and_changes_no_sample(server, check):
    add_lora(check.transformer)
    push_weights(server.handle, check.transformer)
    before = server.generate(**request(server))
    running = start_and_step(server, request(server, **LONG))
    server.sleep()
    server.sleep()
    assert running.result().stop_reason == "completed"
    assert server.get_status()["state"] == "asleep"
    server.wake_up(["weights"])
    with pytest.raises(UnavailableError, match=r"asleep: wake_up \['kv_cache'\]"):
        server.generate(**request(server))
    server.wake_up(["kv_cache"])
    server.wake_up()
    assert server.generate(**request(server)).diffusion_output.equal(before.diffusion_output)


def test_a_cancelled_sample_resumes_without_redoing_a_step(server, check):
    sent, counts = request(server, **LONG), Counts(server)
    aborted = interrupted(server, sent)
    assert (aborted.stop_reason, aborted.log_probs, aborted.diffusion_output.numel()) == ("aborted", None, 0)
    again = interrupted(server, sent | {"resume_from": pickle.loads(pickle.dumps(aborted.partial))})
    assert 0 < aborted.partial.steps_done < again.partial.steps_done
    resumed = server.generate(**sent, resume_from=again.partial)
    assert (counts["steps"], resumed.num_preempted) == (120, 2)
    assert_same_sample(resumed, server.generate(**sent))
    with pytest.raises(InputError, match="resume_from: was made for another prompt"):
        server.generate(**request(server, "a tree"), resume_from=aborted.partial)


def test_a_partial_state_with_any_value_changed_is_refused(server):
    sent = request(server, **LONG)
    partial = interrupted(server, sent).partial
    harms = [
        lambda state: state.progress.latent.view(-1)[3].add_(1e-3),
        lambda state: state.progress.log_probs[0].add_(1e-6),
        lambda state: state.progress.window_latents[0].view(-1)[-1].add_(1),
        lambda state: state.progress.versions.__setitem__(0, 99),
        lambda state: state.settings.update(noise_level=0.5),
    ]
    for harm in harms:
        harm(damaged := pickle.loads(pickle.dumps(partial)))
        with pytest.raises(InputError, match="does not match its checksum"):
            server.generate(**sent, resume_from=damaged)
    assert server.generate(**sent, resume_from=unpack(*pack(partial))).stop_reason == "completed"


def test_a_burst_of_aborts_shares_its_steps(server):
    requests = [request(server, seed=seed, num_inference_steps=1000, sde_window_size=2) for seed in range(100)]
    futures, counts = submit_together(server, requests), Counts(server)
    server.collective_rpc("ping")
    before = counts["forward_passes"]
    aborts = [server.submit("abort_request", sent["request_id"]) for sent in requests]
    assert all(abort.result()["aborted"] for abort in aborts)
    assert {future.result().stop_reason for future in futures} == {"aborted"}
    assert counts["forward_passes"] - before < 50


def test_a_sample_resumed_under_new_weights_says_which_took_each_step(server, check):
    sent = request(server, **LONG)
    aborted = interrupted(server, sent)
    disturb(check.transformer.parameters())
    new = push_weights(server.handle, check.transformer)["policy_version"]
    output, done = server.generate(**sent, resume_from=aborted.partial), aborted.partial.steps_done
    assert output.extra_fields["step_policy_versions"].tolist() == [new - 1] * done + [new] * (100 - done)
    assert (output.extra_fields["first_policy_version"], output.policy_version) == (new - 1, new)
    replay = check(output, **sent)
    over = [gap > tolerance for gap, tolerance in zip(replay.gaps, replay.tolerances, strict=True)]
    assert any(over[:done])
    assert not any(over[done:])


def test_a_cancel_before_the_first_step_and_a_second_one(server):
    server.abort_all_requests()
    waiting = server.submit("generate", **request(server))
    wait_until(lambda: server.get_status()["waiting"])
    assert (len(server.cancel()), server.cancel()) == (1, [])
    for output in (waiting.result(), server.generate(**request(server))):
        assert (output.stop_reason, output.partial) == ("aborted", None)
    server.resume()
    assert server.generate(**request(server)).stop_reason == "completed"


def test_a_cancel_near_the_last_step_loses_nothing(server):
    """Lengths from 2 to 17 steps, so that some end before the cancel, one at about the same time, and some after."""
    requests = [request(server, negative=None, num_inference_steps=steps) for steps in (*range(2, 18), 200)]
    futures = submit_together(server, requests)
    futures[0].result()
    server.cancel()
    server.resume()
    outputs = [future.result() for future in futures]
    assert (outputs[0].stop_reason, outputs[-1].stop_reason) == ("completed", "aborted")
    for sent, output in zip(requests[:-1], outputs, strict=False):
        whole = output if output.stop_reason == "completed" else server.generate(**sent, resume_from=output.partial)
        assert_same_sample(whole, server.generate(**sent))


def test_a_cancel_during_an_update_lets_it_through(server, checkpoint):
    running = start_and_step(server, request(server, num_inference_steps=1000, sde_window_size=2))
    update = server.submit("update_weights", checkpoint)
    wait_until(lambda: server.get_status()["state"] == "updating")
    server.cancel()
    assert running.result().partial.steps_done < 1000
    assert update.result()["policy_version"] == running.result().policy_version + 1
    assert server.get_status()["state"] == "paused"


def test_verls_abort_sequence(server):
    first, second = request(server, **LONG), request(server, seed=2, num_inference_steps=1000, sde_window_size=2)
    futures = [start_and_step(server, second), server.submit("generate", **first)]
    wait_until(lambda: server.get_status()["running"] == 2)
    assert server.abort_request(first["request_id"]) == {"aborted": True, "request_id": first["request_id"]}
    assert server.abort_request("unknown")["aborted"] is False
    assert server.abort_all_requests() == {"aborted_count": 1, "request_ids": [second["request_id"]]}
    assert [future.result().stop_reason for future in futures] == ["aborted"] * 2
    held = server.submit("generate", **request(server))
    for step in ("wait_for_requests_to_drain", "release_kv_cache", "clear_kv_cache", "resume_kv_cache"):
        getattr(server, step)()
    server.set_global_steps(9)
    assert not held.done()
    server.resume_engine_generation()
    server.open_submission_gate()
    assert held.result().extra_fields["global_steps"] == 9
    server.set_global_steps(None)


@pytest.mark.parametrize("rounds", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_many_rounds_grow_neither_memory_nor_shared_memory(server, check, rounds):
    [pid] = server.collective_rpc("ping")
    base, sent = dict(check.transformer.state_dict()), request(server, num_inference_steps=2)
    add_lora(check.transformer)

    def usage():
        worker = psutil.Process(pid)
        return worker.memory_full_info().uss, worker.num_fds(), leftovers()

    for round_number in range(20 + rounds):
        if round_number == 20:
            memory, descriptors, segments = usage()
        server.sleep()
        server.wake_up(["weights"])
        push_weights(server.handle, check.transformer if round_number % 2 else base)
        server.wake_up(["kv_cache"])
        server.generate(**sent)
    later = usage()
    print(f"growth over {rounds} rounds: {(later[0] - memory) / 2**20:.1f} MiB, {later[1] - descriptors} descriptors")
    assert later[0] - memory < 16 * 2**20
    assert later[1] - descriptors < 5
    assert later[2] <= segments


@pytest.mark.parametrize("part", ["window_latents", "versions", "log_probs"])
def test_a_partial_state_that_is_cut_short_is_refused(server, part):
    sent = request(server, **LONG)
    partial = interrupted(server, sent).partial
    damaged = replace(partial, progress=replace(partial.progress, **{part: getattr(partial.progress, part)[:-1]}))
    with pytest.raises(InputError, match="resume_from: is damaged"):
        server.generate(**sent, resume_from=damaged)


def test_a_cancel_behind_4096_samples_waits_for_no_more_than_those_that_run(server):
    sent, counts = request(server, **LONG), Counts(server)
    groups = [server.submit("generate_group", **sent | {"request_id": str(index)}, n=16) for index in range(256)]
    wait_until(lambda: counts["steps"])
    server.cancel()
    assert {sample.stop_reason for group in groups for sample in group.result().samples()} == {"aborted"}
    assert sum(sample.partial is not None for group in groups for sample in group.result().samples()) <= 24


def test_a_late_rpc_fails_alone(server):
    running = start_and_step(server, request(server, **LONG))
    with pytest.raises(UnavailableError, match="ping did not end within"):
        server.collective_rpc("ping", timeout=1e-6)
    assert (running.result().stop_reason, server.get_status()["state"]) == ("completed", "serving")


@pytest.mark.parametrize("noise_level", [1e20, 1e-30, 1e200])
def test_a_noise_level_beyond_float32_is_refused(server, noise_level):
    with pytest.raises(InputError, match="noise_level: must be 0, or from"):
        server.generate(**request(server, noise_level=noise_level))


def test_text_that_is_not_unicode_is_refused(server):
    with pytest.raises(InputError, match="prompt: "):
        server.tokenize("a \ud800")
