"""Images and videos, as people save them."""

import io
import tracemalloc

import numpy as np
import pytest
from media import picture, video
from PIL import Image

from lightrft import UserError
from lightrft.config.data import DataConfig, VideoConfig
from lightrft.data.media.image import load_image
from lightrft.data.media.video import load_video
from lightrft.data.rows import parse_row


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def frames_of(content, most_pixels=10**6, **settings):
    return load_video(content, None, VideoConfig(**settings), most_pixels)


def test_a_jpeg_that_exif_turns_arrives_upright(tmp_path):
    upright, exif = picture(40, 80), Image.Exif()
    exif[0x0112] = 6
    loaded = load_image(saved(upright.rotate(90, expand=True), "JPEG", exif=exif, quality=99), tmp_path).data
    assert np.abs(loaded - np.asarray(upright, float)).mean() < 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_shape_on_a_transparent_ground_of_its_own_colour_stays_visible(tmp_path, mode, ink):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), (2, 2, 6, 6))
    loaded = load_image(saved(image.convert(mode)), tmp_path).data
    assert (loaded[4, 4].tolist(), loaded[0, 0].tolist()) == ([ink] * 3, [255 - ink] * 3)


def test_sixteen_bit_grey_keeps_its_shades(tmp_path):
    image = Image.fromarray(np.array([[0, 32_896, 65_535]], np.uint16))
    assert load_image(saved(image), tmp_path).data[0, :, 0].tolist() == [0, 128, 255]


def test_real_image_files_load(test_data):
    folder = test_data / "formats" / "image"
    loaded = {file.name: load_image(file.name, folder).data for file in folder.iterdir()}
    assert all(image.shape[2] == 3 and image.dtype == np.uint8 and image.std() > 10 for image in loaded.values())
    assert np.abs(loaded["Portrait_1.jpg"] - loaded["Portrait_6.jpg"].astype(float)).mean() < 10


@pytest.mark.parametrize("source", [b"text", saved(picture(99, 99))[:200], np.zeros((4, 4, 3))])
def test_a_broken_picture_is_named(tmp_path, source):
    with pytest.raises(UserError, match="image"):
        load_image(source, tmp_path)


@pytest.mark.parametrize(
    ("form", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("h264", "libx264")]
)
@pytest.mark.parametrize(("settings", "count"), [({}, 8), ({"fps": 1}, 4), ({"max_frames": 5}, 4), ({"fps": 0.5}, 2)])
def test_frames_are_evenly_spread_at_the_stated_rate(form, codec, settings, count):
    clock = [Image.new("RGB", (96, 64), (2 * number,) * 3) for number in range(100)]
    loaded = frames_of(video(4, rate=25, frames=clock, form=form, codec=codec), **settings)
    assert loaded.rate == pytest.approx(count / 4, rel=0.01)
    np.testing.assert_allclose(loaded.data.mean((1, 2, 3)) / 50, np.arange(count) * 4 / count, atol=0.1)


def test_a_video_of_one_frame_and_a_file_of_none():
    assert frames_of(video(0.1)).data.shape == (2, 64, 96, 3)
    with pytest.raises(UserError, match="not a video"):
        frames_of(b"text")


def test_a_phones_upright_video_arrives_upright():
    upright = picture(96, 64)
    loaded = frames_of(video(1, frames=[upright.rotate(90, expand=True)] * 4, turn=-90))
    assert np.abs(loaded.data[0] - np.asarray(upright, float)).mean() < 10


def test_only_the_chosen_frames_are_held_and_at_a_bounded_size():
    content = video(40, 240, 320, frames=[picture(240, 320)] * 400)
    tracemalloc.start()
    loaded = frames_of(content, 120 * 160, max_frames=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert loaded.data.shape == (4, 120, 160, 3)
    assert peak < 10 * 240 * 320 * 3


def test_markers_place_media_only_where_the_row_has_some():
    row = parse_row({"prompt": "Is <image> a <video> tag?<image>", "image": ["a", "b"]}, DataConfig())
    parts = [part.get("text", part["type"]) for part in row.messages[0]["content"]]
    assert parts == ["Is ", "image", " a <video> tag?", "image"]
    with pytest.raises(UserError, match="1 more than"):
        parse_row({"prompt": "<image>", "image": ["a", "b"]}, DataConfig())
