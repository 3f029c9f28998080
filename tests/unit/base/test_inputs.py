import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from omni_rollout import InputError, normalize_token_ids
from omni_rollout.base.media import read_images
from omni_rollout.base.token_ids import drop_masked

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=20))
def test_every_form_of_token_ids_gives_one_list(ids):
    for form in (ids, tuple(ids), [ids], torch.tensor([ids]), np.array(ids), {"input_ids": [ids]}, list(np.array(ids))):
        normalized = normalize_token_ids(form)
        assert normalized == ids
        assert {type(token) for token in normalized} == {int}


@pytest.mark.parametrize("bad", ["text", None, 7, [1.5], [[1], [2]], torch.ones(3), {"ids": [1]}])
def test_other_things_are_not_token_ids(bad):
    with pytest.raises(InputError, match="prompt_ids"):
        normalize_token_ids(bad)


def test_a_mask_drops_padding_on_either_side():
    assert drop_masked([0, 5, 6, 0], torch.tensor([[0, 1, 1, 0]])) == [5, 6]
    with pytest.raises(InputError, match="prompt_mask"):
        drop_masked([1, 2], [1])


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS[None],
        torch.from_numpy(PIXELS).permute(2, 0, 1),
        torch.from_numpy(PIXELS).permute(2, 0, 1) / 255,
        Image.fromarray(PIXELS).convert("RGBA"),
        encoded(Image.fromarray(PIXELS)),
    ],
    ids=["array", "floats", "stack", "tensor", "float tensor", "RGBA", "PNG"],
)
def test_every_form_of_an_image_gives_the_same_pixels(source):
    [image] = read_images(source)
    assert np.array_equal(image, PIXELS)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "CMYK", "I;16"])
def test_white_is_white_in_every_mode(mode):
    white = Image.new(mode, (4, 4), 65535) if mode == "I;16" else Image.new("RGB", (4, 4), "white").convert(mode)
    assert read_images(white)[0].getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("most", [1023, 65535])
def test_a_deep_grey_ramp_stays_a_ramp(most):
    ramp = np.linspace(0, 1, 16).reshape(4, 4)
    files = [f"P5 4 4 {most} ".encode() + np.rint(ramp * most).astype(">u2").tobytes()]
    files.append(encoded(Image.fromarray(np.rint(ramp * 65535).astype(np.uint16))))
    for image in read_images(files):
        assert np.array_equal(np.asarray(image)[..., 0], np.rint(ramp * 255))


def test_images_are_refused_from_their_headers_and_by_their_mode():
    header = encoded(Image.new("1", (7000, 7000)))[:200]
    with pytest.raises(InputError, match="image_data: has 441000000 pixels in all"):
        read_images([header] * 9)
    for mode in "IF":
        with pytest.raises(InputError, match=f"mode {mode}, in which white has no fixed value"):
            read_images(encoded(Image.new(mode, (4, 4)), "TIFF"))


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    [image] = read_images(encoded(Image.fromarray(PIXELS), exif=exif))
    assert np.array_equal(image, np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    "bad",
    [b"text", encoded(Image.fromarray(PIXELS))[:60], "a/path.png", PIXELS * 1.0, Image.new("1", (8000, 8000))],
    ids=["not an image", "cut short", "a path", "floats to 255", "oversized"],
)
def test_a_bad_image_is_named(bad):
    with pytest.raises(InputError, match=r"image_data\[1\]"):
        read_images([PIXELS, bad])
