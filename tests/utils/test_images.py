import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from mmground import GroundingError
from mmground.datasets.transforms.loading import LoadGroundingImage
from mmground.toolkit.inference.requests import Photo
from mmground.utils import images
from mmground.utils.images import decoder_version, image_digest, image_size, read_rgb, to_rgb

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


def ways_in(path, array):
    """The pixels as a file, an upload, a PIL image and an array give them, and as a data loader does."""
    with Image.open(path) as opened:
        first, second = Photo(opened), Photo(opened, "bgr")  # which is the order of arrays alone
    loaded = LoadGroundingImage()({"img_path": str(path)})["img"][..., ::-1]
    return [read_rgb(path), read_rgb(path.read_bytes(), "upload"), first.rgb, second.rgb, Photo(array).rgb, loaded]


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_wide_colours_are_their_plain_twin(tmp_path, noise, bits, suffix):
    wide = noise().astype(np.uint16) << (bits - 8)
    cv2.imwrite(str(path := tmp_path / f"wide.{suffix}"), wide[..., ::-1])
    for rgb in ways_in(path, wide):
        np.testing.assert_array_equal(rgb, noise())
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(GroundingError, match="wide"):
        read_rgb(path)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_twelve_bits_are_not_darkened_by_an_alpha_of_sixteen(tmp_path, noise, suffix):
    wide = np.dstack([noise().astype(np.uint16) * 16, np.full((60, 90), 65535, np.uint16)])
    wide[:10, :, 3], expected = 0, noise().copy()
    expected[:10] = 255
    cv2.imwrite(str(path := tmp_path / f"wide.{suffix}"), wide[..., [2, 1, 0, 3]])
    for rgb in ways_in(path, wide):
        np.testing.assert_array_equal(rgb, expected)


@pytest.mark.parametrize("orientation", STORED)
def test_wide_colours_come_out_upright(tmp_path, noise, orientation):
    stored = STORED[orientation](noise()).astype(np.uint16) * 16
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extratags=[(0x0112, "H", 1, orientation)])
    exif = Image.Exif()
    exif[0x0112] = orientation
    chunk, png = b"eXIf" + exif.tobytes()[6:], cv2.imencode(".png", stored[..., ::-1])[1].tobytes()
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(png[:33] + framed + png[33:])
    (tmp_path / "late.png").write_bytes(png[:-12] + framed + png[-12:])
    for name in ("a.tif", "a.png", "late.png"):
        assert image_size(tmp_path / name) == (90, 60)
        np.testing.assert_array_equal(read_rgb(tmp_path / name), noise(), name)


@pytest.mark.parametrize(("suffix", "channels"), [("tif", 1), ("png", 1), ("png", 3)])
def test_temperatures_are_their_plain_twin(tmp_path, noise, suffix, channels):
    rng, plain = np.random.default_rng(0), noise()[..., :1].copy()
    plain[0, :2, 0] = 0, 255
    for low, span in [(29315, 1500), *rng.integers((7000, 600), (40000, 6000), (5, 2))]:
        wide = (low + plain / 255 * span).astype(np.uint16).repeat(channels, 2)
        expected = plain.repeat(3, 2)
        wide[5, 5], wide[6, 6], expected[5, 5], expected[6, 6] = 0, 65535, 0, 255  # a dead and a stuck pixel
        cv2.imwrite(str(path := tmp_path / f"heat.{suffix}"), wide)
        for rgb in ways_in(path, wide):
            np.testing.assert_array_equal(rgb, expected)


def test_other_layouts_of_a_wide_tiff_are_read_rightly_or_refused(tmp_path, noise):
    write, wide, path = pytest.importorskip("tifffile").imwrite, noise().astype(np.uint16) * 16, tmp_path / "a.tif"
    write(path, np.dstack([wide, wide[..., 0] // 3]), photometric="rgb", extrasamples=["unspecified"])  # infrared
    np.testing.assert_array_equal(read_rgb(path), noise())
    write(path, np.arange(256, dtype=np.int16).reshape(16, 16) * 5 - 301)  # tenths of a degree Celsius
    assert read_rgb(path)[..., 0].ravel().tolist() == list(range(256))
    planes = {"photometric": "rgb", "planarconfig": "separate"}
    write(path, wide.transpose(2, 0, 1) * 16, compression="zlib", **planes)
    np.testing.assert_array_equal(read_rgb(path), noise())
    for compression in (None, "zlib"):
        write(path, wide.transpose(2, 0, 1), compression=compression, **planes)
        with pytest.raises(GroundingError, match="plane by plane"):
            read_rgb(path)


def test_a_wide_photograph_keeps_its_contrast_and_a_plain_one_its_cache_key(tmp_path, noise):
    for name, plain in {"grey.png": noise()[..., 0] // 2 + 40, "hazy.png": noise() // 4 + 150}.items():
        cv2.imwrite(str(tmp_path / name), plain.astype(np.uint16) * 257)
        cv2.imwrite(str(tmp_path / "plain.png"), plain)
        np.testing.assert_array_equal(read_rgb(tmp_path / name), read_rgb(tmp_path / "plain.png"))
        assert decoder_version(tmp_path / name) != decoder_version(tmp_path / "plain.png") == ""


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
