import numpy as np
import pytest
from PIL import Image

from mmground import GroundingError, images
from mmground.images import image_digest, image_size, read_rgb, to_rgb

# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(tmp_path, noise, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"phötö 写真.{suffix}"
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(np.ascontiguousarray(STORED[orientation](noise()))).save(path, exif=exif, **options)
    assert image_size(path) == (90, 60)
    np.testing.assert_allclose(read_rgb(path), noise().astype(int), atol=5)
    with Image.open(path) as opened:
        for _ in range(2):  # the caller's image is not changed
            np.testing.assert_array_equal(to_rgb(opened), read_rgb(path))


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "expected"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("1", 1, "png", (255, 255, 255)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("RGBA", (200, 0, 0, 255), "png", (200, 0, 0)),
        ("RGBA", (0, 0, 0, 128), "png", (127, 127, 127)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "tif", (255, 0, 0)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16", 65535, "tif", (255, 255, 255)),
        ("F", 0.2, "tif", (51, 51, 51)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, value, suffix, expected):
    path = tmp_path / f"image.{suffix}"
    Image.new(mode, (8, 6), value).save(path)
    rgb = read_rgb(path)
    assert (rgb.shape, rgb.dtype) == ((6, 8, 3), np.uint8)
    np.testing.assert_allclose(rgb[3, 4], expected, atol=1)


def test_a_palette_with_a_transparent_colour(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 10, 20, 30])
    image.save(tmp_path / "a.png", transparency=0)
    assert read_rgb(tmp_path / "a.png").tolist() == [[[255, 255, 255], [10, 20, 30]]]


def test_bad_files_are_named(tmp_path, noise, monkeypatch):
    Image.fromarray(noise()).save(tmp_path / "whole.jpg")
    Image.fromarray(noise()).save(tmp_path / "program.eps")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1000])
    (tmp_path / "text.jpg").write_text("hello")
    (tmp_path / "folder.jpg").mkdir()
    causes = {"cut.jpg": "truncated", "text.jpg": "not an image", "none.jpg": "does not exist"}
    for name, cause in {**causes, "folder.jpg": "cannot read", "program.eps": "PostScript"}.items():
        with pytest.raises(GroundingError, match=f"{name}: .*{cause}"):
            read_rgb(tmp_path / name)
    with Image.open(tmp_path / "cut.jpg") as cut, pytest.raises(GroundingError, match="truncated"):
        to_rgb(cut)
    monkeypatch.setattr(images, "MAX_PIXELS", 90 * 60 - 1)
    for reader in (read_rgb, image_size, image_digest):
        with pytest.raises(GroundingError, match="90x60 is past the limit of 5,399 pixels"):
            reader(tmp_path / "whole.jpg")


def test_damaged_files_give_an_image_or_one_message(tmp_path, noise):
    rng = np.random.default_rng(0)
    refused = 0
    for suffix in ("jpg", "png", "gif", "bmp", "webp"):
        path = tmp_path / f"image.{suffix}"
        exif = Image.Exif()
        exif.update({0x0112: 6, 0x010F: "camera", 0x011A: 72.0})
        Image.fromarray(noise()).save(path, exif=exif)
        whole = np.frombuffer(path.read_bytes(), np.uint8)
        for _ in range(60):
            damaged = whole.copy()
            damaged[rng.integers(0, 120, 2)] = rng.integers(0, 16, 2)
            path.write_bytes(damaged.tobytes())
            try:
                assert read_rgb(path).shape == (*image_size(path)[::-1], 3)
            except GroundingError as error:
                assert str(error).startswith(str(path))
                refused += 1
    assert 0 < refused < 300
