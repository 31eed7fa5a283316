"""Every download: models of the Hugging Face hub, and start weights that have an address.

What is on this machine is used without any request. transformers is only ever given a local folder, because it asks
the hub about a name even when all its files are cached.
"""

import json
import threading
import urllib.request
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlparse

import huggingface_hub
import torch
from filelock import FileLock
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from mmground.errors import GroundingError, first_line

T = TypeVar("T")

PATIENCE_SECONDS = 8.0  # for a server's first answer; the hub's own client waits and retries for minutes

# The commits that the bundled models were trained with, which are the default for these names.
PINNED = {
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}
# With those that the other shipped configs name. A model folder needs `--trust` for any other name or commit.
KNOWN = {
    **PINNED,
    "FacebookAI/roberta-base": "e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
}

used: set[Path] = set()  # the cached folders and files that this process has asked for


@dataclass(frozen=True)
class FileSet:
    """The files of a hub model that one purpose needs.

    Attributes:
        forms: Patterns of file names. Any one tuple is enough, and the first that the model has is taken.
        extras: Files that only some models have. They are fetched first, so a whole form shows that none is missing.
        settings: One more such file, without which the part would load wrongly. Another program may have cached a
            form alone, so the cache must hold this file, or the hub's word that the model has none.
    """

    name: str
    forms: tuple[tuple[str, ...], ...]
    extras: tuple[str, ...] = ()
    settings: str | None = None

    def choose(self, files: list[str]) -> list[str]:
        """Which of these files it needs; none when they hold no whole form."""
        for form in self.forms:
            matches = [[file for file in files if fnmatch(file, pattern)] for pattern in form]
            if all(matches):
                return [file for file in files if file in self.extras] + [file for each in matches for file in each]
        return []


CONFIG = FileSet("config", (("config.json",),))
WEIGHTS = FileSet(
    "weights",
    (
        ("model.safetensors",),
        ("model.safetensors.index.json", "model-*.safetensors"),
        ("pytorch_model.bin",),
        ("pytorch_model.bin.index.json", "pytorch_model-*.bin"),
    ),
)
TOKENIZER = FileSet(
    "tokenizer",
    (("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab.txt",), ("*.model",)),
    extras=("special_tokens_map.json", "added_tokens.json"),
    settings="tokenizer_config.json",
)
PROCESSOR = FileSet("image processor", (("preprocessor_config.json",), ("processor_config.json",)))


def is_folder(name: object) -> bool:
    """Whether an encoder's name is that of a local folder. One in `KNOWN` is not, whatever the working folder holds."""
    return isinstance(name, str) and name not in KNOWN and Path(name).is_dir()


def folder(name: str, revision: str | None = None, *parts: FileSet) -> Path:
    """A local folder with a model's config and the given parts, which are downloaded if they are not cached.

    Args:
        name: A model on the hub, or a folder, which is returned as it is.
        revision: The default is the commit in `PINNED`, or else the cached one, or else the latest.
    """
    if is_folder(name):
        return Path(name)
    revision, parts = revision or PINNED.get(name), (CONFIG, *parts)
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except HFValidationError:
        raise GroundingError(f"{name}: this is neither a folder nor the name of a model on the hub") from None
    is_cached = isinstance(config, str) and _holds(name, Path(config).parent, parts)
    snapshot = Path(config).parent if is_cached else _download(name, revision, parts)
    used.add(snapshot.parents[1])
    return snapshot


def commit(name: str, revision: str | None = None) -> str:
    """The commit that a hub model's name stands for on this machine."""
    return folder(name, revision).name


def local_file(location: str) -> Path:
    """A file, given its path or its http(s) address. A download is kept where torch and mmengine look for it."""
    if not location.startswith(("http://", "https://")):
        return Path(location).expanduser()
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(location).path).name)
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _promptly(lambda: urllib.request.urlopen(location).close())
            with FileLock(f"{path}.lock"):  # one rank of each machine downloads, and the others find the file
                if not path.is_file():
                    torch.hub.download_url_to_file(location, str(path))
        except OSError as error:
            raise _unavailable(location, error, path.parent) from None
    used.add(path)
    return path


def fetch_start_weights(model: torch.nn.Module) -> None:
    """Download what the `init_cfg` of each part names by its address, before mmengine would wait for it for ever."""
    for module in model.modules():
        starts = getattr(module, "init_cfg", None) or []
        for start in [starts] if isinstance(starts, dict) else starts:
            if start.get("type") == "Pretrained":
                local_file(str(start["checkpoint"]))


def _holds(name: str, snapshot: Path, parts: Iterable[FileSet]) -> bool:
    files = [path.name for path in snapshot.iterdir() if path.is_file()]
    for part in parts:
        if part.settings and not huggingface_hub.try_to_load_from_cache(name, part.settings, revision=snapshot.name):
            return False
        chosen = part.choose(files)
        indexes = [json.loads((snapshot / file).read_bytes()) for file in chosen if file.endswith(".index.json")]
        if not chosen or any(shard not in files for index in indexes for shard in index["weight_map"].values()):
            return False
    return True


def _download(name: str, revision: str | None, parts: Iterable[FileSet]) -> Path:
    def list_files() -> list[str]:
        listing = huggingface_hub.HfApi().model_info(name, revision=revision).siblings
        # A proxy may let the listing through and no file.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json", revision=revision))
        return [entry.rfilename for entry in listing if "/" not in entry.rfilename]

    try:
        files = _promptly(list_files)
        if lacking := [part.name for part in parts if not part.choose(files)]:
            raise GroundingError(f"{name}: this model on the hub has no {lacking[0]} that transformers reads")
        for settings in filter(None, (part.settings for part in parts)):
            with nullcontext() if settings in files else suppress(EntryNotFoundError):  # its absence is cached too
                huggingface_hub.hf_hub_download(name, settings, revision=revision)
        wanted = [file for part in parts for file in part.choose(files)]
        paths = [huggingface_hub.hf_hub_download(name, file, revision=revision) for file in wanted]
    except GroundingError:
        raise
    except RevisionNotFoundError:
        raise GroundingError(f"{name}: the hub has no revision {revision} of this model") from None
    except RepositoryNotFoundError:
        raise GroundingError(f"{name}: no such folder, and no such model on the hub, or it needs a login") from None
    except Exception as error:  # each version of the client has kinds of its own
        raise _unavailable(name, error, huggingface_hub.constants.HF_HUB_CACHE) from None
    return Path(paths[-1]).parent


def _promptly(request: Callable[[], T]) -> T:
    """The request's result, or a `TimeoutError`. It runs in a thread that does not keep the process alive."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], PATIENCE_SECONDS).done:
        raise TimeoutError(f"no answer in {PATIENCE_SECONDS:g} seconds")
    return outcome.result()


def _unavailable(what: str, error: Exception, cache: object) -> GroundingError:
    cause = first_line(error)
    return GroundingError(
        f"{what} is not on this machine, and cannot be downloaded ({cause}). On a machine with a network, run "
        f"`mmground download MODEL` for the model or config that you use here, and copy what it lists into {cache}"
    )
