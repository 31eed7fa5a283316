"""Pickles of plain data, bare or as torch saves them, read through an allow-list and without torch."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from mmground.errors import GroundingError

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_UNPACKED_BYTES = 2**31


def is_pickle(head: bytes) -> bool:
    return head.startswith((b"\x80", b"PK\x03\x04", b"(l", b"]q", b"(d", b"c__", b"cposix", b"cos\n", b"cbuiltins"))


class _Dtype:
    """Stands in for `numpy.dtype`, so that a file can ask only for plain numbers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"arrays of type {code!r} are not read")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(list[Any]):
    """Stands in for `numpy.ndarray`, as the flat list of its numbers."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.extend(_numbers(state[-1], state[-3]))


def _numbers(data: bytes | str, dtype: _Dtype, *_: Any) -> list[Any]:
    raw = data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data  # a Python 2 string
    return np.frombuffer(raw, dtype.dtype).tolist()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed: dict[tuple[str, str], Any] = {
            ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
            ("numpy", "dtype"): _Dtype,
            ("numpy", "ndarray"): _Array,
            ("numpy.core.multiarray", "_reconstruct"): _Array,
            ("numpy.core.multiarray", "scalar"): lambda dtype, data: _numbers(data, dtype)[0],
            ("numpy.core.numeric", "_frombuffer"): _numbers,
        }
        found = allowed.get((module.replace("numpy._core", "numpy.core"), name))
        if found is None:
            raise GroundingError(f"refused: the pickle would run {module}.{name}, and only plain data is allowed")
        return lambda *arguments: found(*arguments)  # a fresh object that the file may alter


def _next_object(file: IO[bytes]) -> Any:
    return _Unpickler(file, encoding="utf-8", errors="surrogateescape").load()


def load(path: Path) -> Any:
    """The object in a pickle. Arrays come back as flat lists."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                return _next_object(_zipped_pickle(file))
            value = _next_object(file)
            if type(value) is int and value == _TORCH_MAGIC:  # the protocol and the platform come first
                _, _, value = (_next_object(file) for _ in range(3))
            return value
    except GroundingError as error:
        raise GroundingError(f"{path}: {error}") from None
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise GroundingError(f"{path}: not a readable pickle of plain data: {error or type(error).__name__}") from None


def _zipped_pickle(file: IO[bytes]) -> IO[bytes]:
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith("/data.pkl")]
        if len(members) != 1:
            raise GroundingError("this is an archive; unpack it and give the annotation file or folder")
        if members[0].file_size > _MAX_UNPACKED_BYTES:
            raise GroundingError(f"the pickle unpacks to more than the limit of {_MAX_UNPACKED_BYTES:,} bytes")
        return io.BytesIO(archive.read(members[0]))
