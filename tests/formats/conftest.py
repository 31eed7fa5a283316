import json
import zlib

import pytest
from PIL import Image


@pytest.fixture
def tree(tmp_path, blocks):
    """Write files from a mapping. An image is 90x60 and unlike any other; its value is its EXIF orientation."""

    def write(files):
        for name, content in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".jpg"):
                exif = Image.Exif()
                exif[0x0112] = content or 1
                blocks(zlib.crc32(name.encode())).save(path, exif=exif)
            elif isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return tmp_path

    return write
