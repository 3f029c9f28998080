import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.api.token_output import TokenOutput
from omni_rollout.files.folder import FolderWriter, Group, group_path
from omni_rollout.files.prompts import PromptRow
from omni_rollout.files.report import SAMPLES_PER_PAGE, write_report
from tests.sounds import sound
from tests.unit.files.test_movies import humming

FIXTURE = Path(__file__).parents[2] / "fixtures" / "folder_v1"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture
def page(browser):
    """A page that must end with no script error and no request for anything but local files."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def report(tmp_path):
    return write_report(shutil.copytree(FIXTURE, tmp_path / "my rollouts #1"))


def test_the_page_stands_alone(page, report, tmp_path):
    page.goto(Path(shutil.copy(report, tmp_path)).as_uri())
    expect(page.locator(".prompt")).to_have_text(["a café", "waves", "greet"])
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [4, 6, 6, 8]
    expect(page.locator(".text")).to_have_text("hi")
    page.get_by_text("Sample 0").first.click()
    expect(page.locator("figure").get_by_text(str(2**64 - 1))).to_be_visible()


@pytest.mark.parametrize("room", [2**20, 0], ids=["in the page", "beside it"])
def test_a_movie_plays_with_its_sound(page, tmp_path, monkeypatch, room):
    monkeypatch.setattr("omni_rollout.files.report.MOVIE_BYTES", room)
    with FolderWriter(tmp_path, {}) as writer:
        writer.write(Group(0, PromptRow("a hum"), {}, [humming()]))
    page.goto(write_report(tmp_path).as_uri())
    video = page.get_by_label("Sample 0")
    assert video.get_attribute("src").startswith("data:" if room else "groups/")
    page.get_by_text("a hum").click()
    video.evaluate("""async (video) => {
        await video.play();
        while (video.currentTime < 0.3) await new Promise((wake) => setTimeout(wake, 20));
    }""")
    assert video.evaluate("(video) => [video.videoWidth, video.webkitAudioDecodedByteCount > 0]") == [64, True]


@pytest.mark.parametrize("room", [2**20, 0], ids=["in the page", "beside it"])
def test_a_prompts_clip_plays(page, tmp_path, monkeypatch, room):
    monkeypatch.setattr("omni_rollout.files.report.MOVIE_BYTES", room)
    with FolderWriter(tmp_path, {}) as writer:
        writer.write(Group(0, PromptRow("Who?"), {"audio_data": [sound(24_000)]}, [TokenOutput([1])]))
    page.goto(write_report(tmp_path).as_uri())
    clip = page.get_by_label("Clip 0")
    assert clip.get_attribute("src").startswith("data:" if room else "groups/")
    page.get_by_text("Who?").click()
    clip.evaluate("(clip) => clip.play()")
    assert clip.evaluate("(clip) => [clip.duration, clip.webkitAudioDecodedByteCount > 0]") == [1.5, True]


def test_a_thumbnail_opens_its_file(page, report):
    page.goto(report.as_uri())
    page.get_by_alt_text("Sample 1").click()
    expect(page).to_have_url((report.parent / "groups/000000/sample-001.png").as_uri())


def test_light_dark_and_narrow(page, report):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(report.as_uri())
    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        style = page.evaluate("({...getComputedStyle(document.body)})")
        ground, ink = (int(style[name].removeprefix("rgb(").split(",")[0]) for name in ("backgroundColor", "color"))
        assert sign * (ground - ink) > 180
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_markup_in_a_prompt_stays_text(page, tmp_path):
    text = "</template></script><script>document.title = 'ran'</script><img src=x> &amp; \"猫\" <!--"
    with FolderWriter(tmp_path, {"model": text}) as writer:
        writer.write(Group(0, PromptRow(text), {}, [TokenOutput([1], extra_fields={"text": text})]))
    page.goto(write_report(tmp_path).as_uri())
    expect(page.locator(".prompt, .text")).to_have_text([text, text])
    assert page.title() == f"Rollouts: {text}"
    expect(page.locator("img")).to_have_count(0)


def test_ten_thousand_samples(page, tmp_path):
    size, count = 16, 625
    pixels = torch.full((3, 16, 16), 128, dtype=torch.uint8)
    samples = [DiffusionOutput(pixels, torch.zeros(2), settings={"seed": seed}) for seed in range(size)]
    with FolderWriter(tmp_path, {}) as writer:
        writer.write(Group(0, PromptRow("a fox"), {}, samples, [[0.0, 0.0]] * size))
    # Copies, since writing syncs every file to the disk.
    record = json.loads((group_path(tmp_path, 0) / "group.json").read_text())
    for index in range(1, count):
        copy = shutil.copytree(group_path(tmp_path, 0), group_path(tmp_path, index))
        row = record["row"] | {"prompt": "a Blue heron" if index == 400 else "a fox"}
        gaps = [[0.0, 1e-3 if index == 500 else 1e-7]] * size
        (copy / "group.json").write_text(json.dumps(record | {"index": index, "row": row, "gaps": gaps}))
    report = write_report(tmp_path)

    start = time.monotonic()
    page.goto(report.as_uri())
    expect(page.locator("#totals")).to_contain_text("10,000 samples")
    expect(page.locator("img")).to_have_count(SAMPLES_PER_PAGE)
    first = page.locator("h2 small").first
    page.get_by_role("button", name="Next").click()
    expect(first).to_have_text(f"#{SAMPLES_PER_PAGE // size}")
    page.get_by_label("Page").fill("9999")
    page.keyboard.press("Enter")
    expect(page.locator("h2 small").last).to_have_text(f"#{count - 1}")
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    page.get_by_label("Order").select_option("gap")
    expect(first).to_have_text("#500")
    for query, found in (("HERON blue", ["#400"]), ("#12", ["#12"]), ("walrus", [])):
        page.get_by_label("Filter").fill(query)
        expect(page.locator("h2 small")).to_have_text(found)
    assert time.monotonic() - start < 30


def test_the_replay_checks_result_is_shown(page, tmp_path):
    samples = [DiffusionOutput(torch.zeros(3, 8, 8, dtype=torch.uint8), torch.zeros(1))] * 2
    cause = "weights: <b>transformer.img_in</b> has no adapter in the rollout"
    with FolderWriter(tmp_path / "run", {}) as writer:
        writer.write(Group(0, PromptRow("a fox"), {}, samples))
        checks = [{"cause": each, "same_weights": not each, "velocity_error": 0.012} for each in (None, cause)]
        writer.set_gaps(0, [[1e-4], [1e-4]], checks)
    page.goto(write_report(tmp_path / "run").as_uri())
    expect(page.locator("header")).to_contain_text("1 of 2 pass the replay check")
    expect(page.locator("header")).to_contain_text(f"1 failed. {cause}")
    expect(page.locator("figcaption > dl")).to_contain_text(["velocity error1.2e-02weightsmatch", "failed onweights"])
