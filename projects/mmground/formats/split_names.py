"""The names that tools give to splits, and choosing one of them."""

from collections.abc import Sequence

from mmground.errors import GroundingError

_KINDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


class SplitNeeded(GroundingError):
    """The data has several splits, and none was chosen."""

    names: Sequence[str] = ()


def split_kind(name: str) -> str | None:
    """Which of train, val and test a name such as "Validation" or "train2017" stands for."""
    word = name.lower().rstrip("0123456789")
    return next((kind for kind, words in _KINDS.items() if word in words), None)


def choose_split(names: Sequence[str], wanted: str | None, where: object) -> str | None:
    """The name that `wanted` means; without it, the only name, or None where there is none."""
    fitting = list(names)
    if wanted is not None:
        kind = split_kind(wanted) if wanted.isalpha() else None  # "val2017" means only itself
        exact = [name for name in names if name.lower() == wanted.lower()]
        fitting = exact or [name for name in names if kind and split_kind(name) == kind]
        if not fitting:
            raise GroundingError(f"{where}: there is no split {wanted!r}; it has {', '.join(names) or 'none'}")
    if len(fitting) > 1:
        error = SplitNeeded(f"{where}: choose a split (--split): {', '.join(fitting)}")
        error.names = fitting
        raise error
    return next(iter(fitting), None)
