import base64
import io
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.base.errors import InputError
from omni_rollout.files.codec import Unpacker
from omni_rollout.files.folder import FolderWriter, Group
from omni_rollout.files.prompts import PromptRow
from omni_rollout.files.report import write_report


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "fixtures" / "folder_v1", tmp_path / "rollouts")


def report_of(path, *groups, run=None):
    with FolderWriter(path, run or {}) as writer:
        for group in groups:
            writer.write(group)
    return write_report(path).read_text("utf-8")


def test_the_report_shows_every_kind_of_group(folder):
    assert write_report(folder) == folder / "report.html"
    page = (folder / "report.html").read_text("utf-8")
    for shown in ("a café", str(2**64 - 2), "<td>750.0<td>1.25000<td>0\n", "<b>1.0e-06</b>", "<b>3 to 4</b>", ">hi<"):
        assert shown in page
    links = re.findall(r'href="([^"]*)"', page)
    assert [Path(link).name for link in links] == [
        "input-000.png",
        "sample-000.png",
        "sample-001.png",
        "sample-000.webp",
    ]
    assert all((folder / link).is_file() for link in links)
    sources = [source.removeprefix("data:image/webp;base64,") for source in re.findall(r'src="([^"]*)"', page)]
    assert [Image.open(io.BytesIO(base64.b64decode(source))).n_frames for source in sources] == [1, 1, 1, 3]


def test_the_report_depends_on_the_contents_alone(folder, tmp_path):
    elsewhere = shutil.copytree(folder, tmp_path / "elsewhere")
    (elsewhere / ".report.html.part").write_text("left by a killed run")
    assert write_report(folder).read_bytes() == write_report(elsewhere).read_bytes()
    assert not (elsewhere / ".report.html.part").exists()


def test_trajectories_are_not_read(folder, monkeypatch):
    sizes, read = [], Unpacker._tensor
    monkeypatch.setattr(
        Unpacker, "_tensor", lambda *arguments: sizes.append(read(*arguments).numel()) or read(*arguments)
    )
    write_report(folder)
    assert set(sizes) == {2}


def test_text_stays_text(tmp_path):
    text = "</template><b id=x>{{ 7 * 7 }}"
    row = PromptRow(text, text, [{"role": text, "content": text}], extra={text: text})
    sample = TokenOutput([1], extra_fields={"text": text}, settings={"stop": text})
    page = report_of(tmp_path, Group(0, row, {}, [sample]), run={"model": text})
    assert "<b id=x>" not in page
    assert page.count("&lt;b id=x&gt;{{ 7 * 7 }}") == 11


def test_values_that_are_not_finite_are_not_hidden(tmp_path):
    sample = DiffusionOutput(torch.zeros(4, 4), torch.tensor([math.inf, -math.inf]))
    page = report_of(tmp_path, Group(5, PromptRow("a"), {}, [sample], [[1e-7, math.nan]]))
    assert "<b>inf</b> largest replay gap, in #5" in page
    assert "latent output" in page


def test_a_folder_without_groups(tmp_path):
    assert "<b>0</b> samples" in report_of(tmp_path)


def test_damage_keeps_the_last_report(folder):
    before = write_report(folder).read_bytes()
    (folder / "groups/000001/sample-000.webp").write_bytes(b"")
    with pytest.raises(InputError, match=r"sample-000\.webp does not match"):
        write_report(folder)
    assert (folder / "report.html").read_bytes() == before
    assert not list(folder.glob(".report*"))
