import dataclasses
import errno
import json
import math
import os
import shutil
import signal
from pathlib import Path

import numpy
import pytest
import soundfile
import torch
from PIL import Image

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base.errors import InputError, RolloutError
from omni_rollout.files import folder as folder_module
from omni_rollout.files.folder import FolderWriter, Group, load_rollouts
from omni_rollout.files.prompts import PromptRow
from tests.sounds import sound

FIXTURE = Path(__file__).parents[2] / "fixtures" / "folder_v1"
RUN = {"model": {"path": "tiny"}, "rollout": {"pipeline": {"height": 8}}, "seed": 2**64 - 1, "n": 2}


def ramp(*shape, start=0, dtype=torch.float32):
    return ((torch.arange(math.prod(shape)) * 7 + start) % 251).reshape(shape).to(dtype)


def fixture_groups():
    """What the fixture holds. Neither may ever change."""
    images = [
        DiffusionOutput(
            ramp(3, 8, 6, start=number, dtype=torch.uint8),
            torch.tensor([-0.5, 0.25 + number]),
            extra_fields={
                "all_latents": ramp(3, 2, 4, start=number),
                "all_timesteps": torch.tensor([1000.0, 750.0]),
                "prompt_embeds": ramp(2, 4, dtype=torch.bfloat16),
                "prompt_embeds_mask": torch.ones(2, dtype=torch.int64),
                "negative_prompt_embeds": None,
                "img_shapes": [[(1, 2, 2)]],
                "policy_version": 3,
            },
            request_id=f"0-{number}",
            settings={"seed": 2**64 - 1 - number, "sde_window_range": (0, 5), "noise_level": 0.7},
        )
        for number in range(2)
    ]
    row = PromptRow("a café", " ", images=(Path("/data/a.png"), b"\x89PNG"), extra={"tag": ["x"], "$tensor": 1})
    request = {"prompt_ids": [1, 2], "extra_prompt_ids": {"t5": [3]}, "image_data": [Image.new("RGB", (4, 2), "red")]}
    video = DiffusionOutput(ramp(3, 3, 8, 8, dtype=torch.uint8), settings={"frame_rate": 8.0})
    tokens = TokenOutput([5, 6], [-0.1, -math.inf], num_preempted=1, extra_fields={"text": "hi", "policy_version": 4})
    chat = [{"role": "user", "content": "greet"}]
    return [
        Group(0, row, request, images, [[0.0, 1e-7], [2e-7, 0.0]]),
        Group(1, PromptRow("waves"), {"prompt_ids": [4]}, [video]),
        Group(2, PromptRow("greet", messages=chat), {"prompt_ids": [7]}, [tokens], [[1e-6, 0.0]]),
    ]


def comparable(value):
    if dataclasses.is_dataclass(value):
        return type(value), comparable(vars(value))
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(comparable, value))
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return value.dtype, value.shape, value.tolist()
    return (value.mode, value.size, value.tobytes()) if isinstance(value, Image.Image) else (type(value), value)


def write(path, groups, run=RUN):
    with FolderWriter(path, run) as writer:
        for group in groups:
            if not writer.has(group.index):
                writer.write(group)
    return path


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def one_sample(output, **fields):
    return Group(0, PromptRow("a"), {}, [DiffusionOutput(output, **fields)])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write(tmp_path_factory.mktemp("whole"), fixture_groups())


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def test_format_version_1_always_loads():
    rollouts = load_rollouts(FIXTURE)
    assert rollouts.run == RUN
    assert comparable(list(rollouts)) == comparable(fixture_groups())


def test_what_was_written_comes_back(whole):
    rollouts = load_rollouts(whole)
    assert (rollouts.run, len(rollouts), rollouts[-1].index) == (RUN, 3, 2)
    assert comparable(list(rollouts)) == comparable(fixture_groups())
    assert Image.open(whole / "groups/000000/sample-001.png").size == (6, 8)
    assert Image.open(whole / "groups/000001/sample-000.webp").n_frames == 3


@pytest.mark.parametrize(
    ("output", "output_type", "picture"),
    [
        (ramp(4, 2, 2), "latent", []),
        (ramp(3, 2, 2) / 251, "image", ["sample-000.png"]),
        (ramp(1, 1, 1, dtype=torch.uint8), "image", ["sample-000.png"]),
        (ramp(1, 3, 2, 2, dtype=torch.uint8), "image", ["sample-000.webp"]),
    ],
)
def test_every_kind_of_output_and_field_is_exact(tmp_path, output, output_type, picture):
    base = ramp(4, 4)
    fields = {"views": [base[0], base.T], "empty": torch.empty(0, 2), "scalar": torch.tensor(True), "bytes": b""}
    fields |= {"array": numpy.arange(3), "by_step": {1: None}, "text": "\udc80"}
    group = one_sample(output, extra_fields=fields, settings={"output_type": output_type})
    assert comparable(load_rollouts(write(tmp_path, [group]))[0]) == comparable(group)
    assert [path.name for path in tmp_path.rglob("sample-*")] == picture


def test_clips_and_routed_experts_come_back(tmp_path):
    sample = TokenOutput([1, 2], routed_experts=ramp(3, 2, 2, dtype=torch.uint8))
    group = Group(0, PromptRow("a", audios=(Path("/a.wav"), b"RIFF")), {"audio_data": [(sound(999), 8000)]}, [sample])
    assert comparable(load_rollouts(write(tmp_path, [group]))[0]) == comparable(group)
    assert soundfile.info(tmp_path / "groups/000000/clip-000.flac").duration == pytest.approx(999 / 8000)


def test_equal_tensors_are_stored_once(tmp_path):
    samples = [DiffusionOutput(ramp(2, start=n), extra_fields={"prompt_embeds": ramp(10_000)}) for n in range(8)]
    write(tmp_path, [Group(0, PromptRow("a"), {}, samples)])
    assert 40_000 < (tmp_path / "groups/000000/tensors.safetensors").stat().st_size < 42_000


def test_the_order_of_arrival_leaves_no_trace(whole, tmp_path):
    assert contents(write(tmp_path, fixture_groups()[::-1], dict(reversed(RUN.items())))) == contents(whole)


def fail_at(monkeypatch, moment, failure):
    """Every step of writing ends in a sync, so counting them visits each state that the folder passes through."""
    calls = iter(range(1000))
    monkeypatch.setattr(folder_module, "_sync", lambda path: failure() if next(calls) == moment else None)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_run_ends_as_a_whole_one(whole, tmp_path, monkeypatch, error):
    def failure():
        raise error

    for moment in range(15):
        fail_at(monkeypatch, moment, failure)
        with pytest.raises(type(error)):
            write(tmp_path / str(moment), fixture_groups())
        assert contents(write(tmp_path / str(moment), fixture_groups())) == contents(whole)


@pytest.mark.parametrize("moment", [0, 4, 12])
def test_a_killed_run_ends_as_a_whole_one(whole, tmp_path, monkeypatch, moment):
    groups = fixture_groups()
    if (child := os.fork()) == 0:
        try:
            fail_at(monkeypatch, moment, lambda: os.kill(os.getpid(), signal.SIGKILL))
            write(tmp_path, groups)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert (tmp_path / ".staging").exists()
    assert contents(write(tmp_path, groups)) == contents(whole)


def test_another_run_is_refused(copy, whole):
    with pytest.raises(InputError, match=r"rollout\.pipeline\.height is 8 there and 16 here"):
        write(copy, [], RUN | {"rollout": {"pipeline": {"height": 16}}})
    assert contents(copy) == contents(whole)


@pytest.mark.parametrize(("name", "message"), [("notes.txt", "holds 'notes.txt'"), ("manifest.json", "something else")])
def test_a_foreign_folder_is_left_alone(tmp_path, name, message):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=message):
        write(tmp_path, [])
    with pytest.raises(InputError, match="is a file"):
        write(tmp_path / name, [])
    with pytest.raises(InputError, match="not a rollout folder"):
        load_rollouts(tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


def test_one_writer_at_a_time(tmp_path):
    with FolderWriter(tmp_path, RUN) as first, pytest.raises(InputError, match="another process is writing"):
        write(tmp_path, [])
    with pytest.raises(RolloutError, match="inside its `with`"):
        first.write(fixture_groups()[0])
    assert len(load_rollouts(write(tmp_path, fixture_groups()))) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": 0}, "already holds group 0"),
        ({"index": -1}, "index"),
        ({"samples": []}, "at least one"),
        ({"gaps": [[], []]}, "2 lists for 1 samples"),
        ({"samples": [TokenOutput([], stop_reason="aborted")]}, "aborted"),
        ({"request": {"mask": {1}}}, r"request\.mask: a set"),
    ],
)
def test_bad_groups(copy, whole, change, message):
    with FolderWriter(copy, RUN) as writer, pytest.raises(InputError, match=message):
        writer.write(dataclasses.replace(one_sample(ramp(1)), **{"index": 9} | change))
    assert contents(copy) == contents(whole)


def test_a_newer_or_damaged_manifest(copy):
    manifest = copy / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*upgrade"):
        load_rollouts(copy)
    manifest.write_text("{")
    with pytest.raises(InputError, match=r"manifest\.json: is damaged"):
        write(copy, [])


@pytest.mark.parametrize("name", ["group.json", "tensors.safetensors", "sample-001.png", "input-000.png"])
@pytest.mark.parametrize("damage", ["cut", "changed", "deleted"])
def test_damage_is_named_and_can_be_mended(copy, whole, name, damage):
    path = copy / "groups/000000" / name
    data = path.read_bytes()
    path.write_bytes(data[:-9] if damage == "cut" else data[:-1] + b"\x55")
    if damage == "deleted":
        path.unlink()
    rollouts = load_rollouts(copy)
    with pytest.raises(InputError, match=f"000000: is damaged.*{name}"):
        rollouts[0]
    assert rollouts[1].row.prompt == "waves"
    shutil.rmtree(path.parent)
    assert contents(write(copy, fixture_groups())) == contents(whole)


def test_a_run_continues_under_a_recipe_that_has_gained_a_key_without_effect(tmp_path):
    def run(**more):
        return {"config": {"dtype": "bfloat16", **more}, "model_config": {"path": "a"}}

    with FolderWriter(tmp_path, run()), pytest.raises(InputError, match=r"another run \(config.dtype"):
        FolderWriter(tmp_path, run(dtype="float32")).__enter__()
    with FolderWriter(tmp_path, run(calculate_log_probs=True, rollout_attn_backend="TORCH_SDPA")):
        assert load_rollouts(tmp_path).run == run()


def test_the_second_releases_folder_with_sound_opens_whole():
    video, answer = load_rollouts(FIXTURE.with_name("f467493") / "folder")
    fields = video.samples[0].extra_fields
    assert (video.samples[0].diffusion_output.shape, fields["audio"].shape) == ((9, 3, 32, 32), (2, 7920))
    assert fields["all_next_latents"].shape == fields["all_latents"].shape
    [(waveform, rate)] = answer.request["audio_data"]
    assert (len(waveform), rate, answer.row.audios[0][:4], answer.row.videos) == (4000, 16_000, b"fLaC", ())
    assert len(answer.samples[0].routed_experts) == answer.samples[0].extra_fields["num_prompt_tokens"] + 63
