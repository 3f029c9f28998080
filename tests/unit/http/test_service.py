import contextlib
import math
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import safetensors.torch

from omni_rollout import EngineError, InputError, RolloutClient, SamplingError, UnavailableError, WeightSyncError
from omni_rollout.http.app import build_pool_app
from omni_rollout.http.wire import digest_of
from omni_rollout.routes import guard
from omni_rollout.routes.service import Service
from tests.unit.pool.fakes import fake_pool, request, seeds, wait_until, weights

ENDLESS = request(steps=10**9)


@contextlib.contextmanager
def serving(key=None, weights_dir=None, **options):
    with (
        ThreadPoolExecutor(8) as threads,
        fake_pool(**options) as (pool, cluster),
        Service("127.0.0.1", 0, key, 2**16, 30) as service,
        RolloutClient(service.url, key, backoff=0.001) as client,
        httpx.Client(base_url=service.url, trust_env=False, timeout=60) as http,
    ):
        ready = threading.Event()
        running = threads.submit(service.run, build_pool_app(pool, weights_dir, 8, 12), ready.set, pool.resume_async)
        assert ready.wait(30)
        try:
            yield types.SimpleNamespace(**locals())
        finally:
            pool.abort(None)
            service.stop()
            running.result()


def running_calls(cluster):
    return sum(len(server.running) for server in cluster.servers)


def test_the_client_gives_what_the_pool_would():
    with serving(config={"algo": {"seed": 40}}) as s:
        prompt = s.client.tokenize("hi")
        [sample] = s.client.generate([prompt | {"request_id": "mine"}])
        assert (prompt["prompt_ids"], sample.request_id, sample.diffusion_output.max()) == ([104, 105], "mine", 40)
        groups = dict(s.client.stream_groups([request(n=3, seed=0), {"prompt_ids": []}]))
        assert (seeds(groups[0]), groups[1].field) == ([0, 1, 2], "prompt_ids")
        assert str(groups[1]) == "request 1 was refused: prompt_ids: is empty"
        assert s.client.metrics()["retries"] == 0
        assert "omni_rollout_samples_total 4.0" in s.http.get("/metrics").text


def test_only_the_service_retries_a_failing_sample_and_the_error_counts_its_runs():
    def fail_seed_2(server, samples):
        if 2 in seeds(samples):
            raise EngineError("out of memory")
        return samples

    with serving() as s:
        s.cluster.after = fail_seed_2
        with pytest.raises(SamplingError, match="after 4 attempt"):
            s.client.generate([request(seed=2)])
        assert (len(s.cluster.asked), s.client.metrics()["retries"]) == (4, 0)
        [failure] = s.client.generate_groups([request(n=4, seed=0)], return_exceptions=True)
        assert seeds(failure.samples) == [0, 1, None, 3]
        assert failure.failures[0].attempts == sum(2 in asked for *_, asked in s.cluster.asked[4:])


def test_a_service_that_has_gone_gives_a_structured_error():
    with serving() as s:
        s.client.status()
        s.service.stop()
        s.running.result()
        with pytest.raises(SamplingError, match=r"after 4 attempt.*cannot reach") as raised:
            s.client.generate([request()])
    assert (raised.value.failures[0].status, raised.value.context["model"]) == ("unavailable", "a/model")


def test_controls_reach_every_replica():
    with serving() as s:
        waiting = s.threads.submit(s.client.generate, [request(steps=100)])
        wait_until(lambda: s.cluster.steps_taken)
        s.client.cancel()
        s.client.sleep()
        assert s.http.get("/health").json() == {"state": "asleep"}
        s.client.update_weights(weights(a=1), {"r": 1, "lora_alpha": 1})
        assert s.client.remove_lora(version=7)["policy_version"] == 7
        s.client.wake_up()
        s.client.reset_prefix_cache()
        s.client.set_global_steps(3)
        s.client.resume()
        assert set(waiting.result()[0].extra_fields["versions"]) == {0, 7}
        told = {"cancel", "sleep", "receive_update", "wake_up", "reset_prefix_cache", "set_global_steps", "resume"}
        assert all(told <= set(server.told) for server in s.pool.servers)
        with pytest.raises(WeightSyncError, match="NaN"):
            s.client.update_weights(weights(a=math.nan))


def test_the_key_guards_every_route_but_health():
    with serving("sécret") as s:
        paths = s.http.get("/openapi.json", headers={b"Authorization": "Bearer sécret".encode()}).json()["paths"]
        assert "prompt_ids" in str(paths["/v1/groups"]["post"]["requestBody"])
        routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/openapi.json")]
        for headers in ({}, {"Authorization": "Bearer secret"}):
            codes = {route: s.http.request(*route, headers=headers).status_code for route in routes}
            assert codes.pop(("get", "/health")) == 200
            assert (len(codes), set(codes.values())) == (18, {401})
        with RolloutClient(s.service.url, "wrong") as stranger, pytest.raises(InputError, match="api_key"):
            stranger.sleep()
        assert s.client.status()["state"] == "serving"


@pytest.mark.parametrize("headers", [{"Origin": "http://site.example"}, {"Host": "site.example"}])
def test_without_a_key_a_web_page_is_refused(headers):
    with serving() as s:
        assert s.http.post("/v1/sleep", headers=headers).status_code == 403
        assert s.pool.status()["state"] == "serving"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example"])
def test_an_address_beyond_loopback_needs_a_key(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(InputError, match="needs an API key"):
        Service(host, 0, "", 1, 1)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        Service("127.0.0.1", taken.getsockname()[1], None, 1, 1)


def test_weight_paths_stay_inside_their_folder(tmp_path):
    inside, outside = tmp_path / "weights", tmp_path / "weights-of-others"
    for folder in (inside / "step", inside / "linked", outside):
        folder.mkdir(parents=True)
    for folder in (inside / "step", outside):
        safetensors.torch.save_file(weights(a=1), folder / "w.safetensors")
    (inside / "door").symlink_to(outside)
    (inside / "linked" / "w.safetensors").symlink_to(outside / "w.safetensors")
    with serving(weights_dir=inside) as s:
        for path in ("../weights-of-others", outside, outside / "absent", "door", "linked"):
            with pytest.raises(InputError, match="leads outside"):
                s.client.update_weights(path)
        for path in ("absent", "nul\0"):
            assert s.http.post("/v1/weights", json={"path": path}).status_code == 400
        for version, path in enumerate(["step", inside / "step" / "w.safetensors"], 1):
            assert s.client.update_weights(path)["policy_version"] == version
    with serving() as s, pytest.raises(InputError, match="without --weights-dir"):
        s.client.update_weights(inside / "step")


@pytest.mark.parametrize(
    ("route", "options", "status", "field"),
    [
        ("groups", {"json": request(n=9)}, 413, "n"),
        ("samples", {"json": request() | {"sampling_params": {"n": 9}}}, 413, "n"),
        ("images/generations", {"json": {"prompt": "a", "n": 9}}, 413, "n"),
        ("samples", {"content": b" " * (2**16 + 1)}, 413, "body"),
        ("samples", {"content": iter([b" " * 2**15] * 3)}, 413, "body"),
        ("samples", {"content": b"{"}, 400, "body"),
        ("samples", {"json": [1]}, 400, "body"),
        ("samples", {"json": {"promt_ids": [1]}}, 400, "promt_ids"),
        ("images/generations", {"json": {"prompt": "a", "size": "big"}}, 400, "size"),
        ("weights", {"json": {}}, 400, "body"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(route, options, status, field):
    with serving() as s:
        response = s.http.post(f"/v1/{route}", **options)
        assert (response.status_code, response.json()["error"]["param"], s.cluster.asked) == (status, field, [])


def test_a_full_queue_answers_503_and_the_client_waits_for_room():
    with serving() as s:
        holder = s.threads.submit(s.http.post, "/v1/groups", json=ENDLESS | {"n": 8, "request_id": "long"})
        wait_until(lambda: running_calls(s.cluster))
        refused = s.http.post("/v1/groups", json=request(n=5))
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        with RolloutClient(s.service.url, max_attempts=1, timeout=0.3) as hasty:
            assert "the queue holds 8" in str(hasty.generate_groups([request(n=5)], return_exceptions=True)[0])
        patient = s.threads.submit(s.client.generate_groups, [request(n=5, seed=0)])
        assert s.http.post("/v1/abort", json={"request_id": "long"}).json() == {"aborted": True}
        assert (holder.result().status_code, seeds(patient.result()[0])) == (409, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("route", "body"), [("samples", ENDLESS), ("images/generations", {"prompt": "a", "steps": 10**9})]
)
def test_a_client_that_leaves_has_its_work_aborted(route, body):
    with serving() as s:
        with pytest.raises(httpx.ReadTimeout):
            s.http.post(f"/v1/{route}", json=body, timeout=0.5)
        wait_until(lambda: s.cluster.asked and not running_calls(s.cluster))
        assert sum("abort_request" in server.told for server in s.pool.servers) == 1


def test_stopping_drains_even_paused_work():
    with serving() as s:
        waiting = s.threads.submit(s.client.generate, [request(seed=1, steps=100)])
        wait_until(lambda: s.cluster.steps_taken)
        s.client.cancel()
        s.service.stop()
        assert seeds(waiting.result()) == [1]
        s.running.result()
        with pytest.raises(UnavailableError, match="cannot reach"):
            s.client.status()


def test_a_body_that_stalls_is_answered_and_closed(monkeypatch):
    monkeypatch.setattr(guard, "BODY_STALL_SECONDS", 0.2)
    with serving() as s, socket.create_connection(("127.0.0.1", s.http.base_url.port), 30) as stalled:
        stalled.sendall(b"POST /v1/samples HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
        assert stalled.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_a_body_that_changed_on_the_way_is_not_read():
    with serving() as s:
        headers = {"Content-Digest": digest_of(b'{"prompt": "hi"}'), "Content-Type": "application/json"}
        whole, changed = (
            s.http.post("/v1/tokenize", content=f'{{"prompt": "{x}"}}', headers=headers) for x in ("hi", "ho")
        )
        assert (whole.is_success, changed.is_success) == (True, False)
        assert "changed on the way" in changed.text
