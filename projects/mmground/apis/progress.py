"""The unfinished output of `mmground predict` or `label`, from which a run goes on."""

import json
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from mmground.errors import GroundingError
from mmground.files import atomic_path


class PartialFile:
    """A header that names the model, then a line for each sample: the hash of its inputs, a tab, its predictions.

    Only where each line starts is kept in memory.
    """

    def __init__(self, path: Path, file: BinaryIO, model_key: str, command: str = "predict") -> None:
        self.command = command
        self.path = path
        self._file = file
        self._header = f"mmground {command} 1 {model_key}\n".encode()
        self._starts = array("q")

    def __len__(self) -> int:
        return len(self._starts)

    def refuse(self, cause: str) -> GroundingError:
        return GroundingError(f"{self.path}: {cause}; choose another --out, or discard this file with --restart")

    def resume(self) -> Iterator[str]:
        """The hashes of the finished samples. A last line that an interruption cut short is then removed."""
        self._file.seek(0)
        header = self._file.readline(1024)
        if not self._header.startswith(header):
            is_ours = header.startswith(f"mmground {self.command} 1".encode())
            other = "another model, config or --fast setting" + ", or other classes or options" * (
                self.command == "label"
            )
            cause = other if is_ours else f"something other than `mmground {self.command}`"
            raise self.refuse(f"this unfinished file is from {cause}")
        end = len(header) if header == self._header else 0
        for line in self._file:
            key, _, content = line.partition(b"\t")
            if not (line.endswith(b"\n") and _is_json(content)):
                break
            yield key.decode(errors="replace")
            self._starts.append(end)
            end += len(line)
        self._file.truncate(end)
        self._file.seek(end)
        if end == 0:
            self._file.write(self._header)

    def append(self, key: str, line: dict[str, Any]) -> None:
        self._starts.append(self._file.seek(0, os.SEEK_END))
        self._file.write(f"{key}\t{json.dumps(line)}\n".encode())
        self._file.flush()

    def line(self, number: int) -> bytes:
        self._file.seek(self._starts[number])
        return self._file.readline().partition(b"\t")[2]

    def publish(self, out: Path, order: np.ndarray) -> None:
        """Write the lines numbered `order` as the predictions file."""
        with atomic_path(out) as temporary, open(temporary, "wb") as target:
            target.writelines(map(self.line, order))
            target.flush()
            os.fsync(target.fileno())


def _is_json(content: bytes) -> bool:
    try:
        json.loads(content)
    except ValueError:
        return False
    return True


@contextmanager
def partial_file(out: Path, model_key: str, restart: bool = False, command: str = "predict") -> Iterator[PartialFile]:
    """OUT.partial, held against other runs. It is removed when the block ends without an error."""
    path = out.with_name(f"{out.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise GroundingError(f"{out}: another `mmground {command}` is writing this file") from None
    try:
        with open(path, "r+b" if path.exists() and not restart else "w+b") as file:
            yield PartialFile(path, file, model_key, command)
        path.unlink()
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
