"""Writing files so that an interruption never leaves half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block ends without an error."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield temporary
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    """A folder under $MMGROUND_CACHE, or else under the user's cache folder."""
    root = os.environ.get("MMGROUND_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mmground")
    return Path(root, name).expanduser().absolute()
