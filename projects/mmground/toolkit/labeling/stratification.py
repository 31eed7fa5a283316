"""Splits that are stratified by class, and stable as the data grows.

A hash of its name puts each group of images in a split, so adding an image moves no other. Then as few groups as
possible move, until each class has its share in each split.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, islice

from mmground.errors import GroundingError, counted
from mmground.toolkit.labeling.image_groups import image_groups

TRAIN, VAL_SHARE = "train", 0.2
_ALL = None  # the stratum of every image
_CANDIDATES = 200  # among which the group to move is chosen


@dataclass(eq=False)
class _Group:
    fraction: float
    images: Counter[str | None] = field(default_factory=Counter)  # how many show each class
    split: str = ""
    is_pinned: bool = False


def hash_fraction(name: str, seed: int) -> float:
    """A number from 0 to under 1 that looks random, and is the same on every machine."""
    return int.from_bytes(hashlib.sha256(ascii((seed, name)).encode()).digest()[:6], "big") / 2**48


def stratified_split(
    classes_of: Mapping[str, Collection[str]],
    shares: Mapping[str, float],
    seed: int = 0,
    pinned: Mapping[str, str] | None = None,
    exact: bool = True,
) -> dict[str, str]:
    """The split of each image, given the classes that each shows. What `shares` leaves is "train".

    Args:
        pinned: The splits that some of the images have had, and keep.
        exact: Meet the shares as closely as whole images can. Otherwise a class may have from half to twice its
            share, and hardly any image moves to another split when more are added.
    """
    if not all(0 <= share < 1 for share in shares.values()) or not 0 < sum(shares.values()) < 1:
        raise GroundingError(f"the shares must be fractions that add up to between 0 and 1, not {dict(shares)}")
    shares = {name: share for name, share in shares.items() if share}
    names = image_groups(classes_of, len(shares) + 1)
    groups = {name: _Group(hash_fraction(name, seed)) for name in sorted(set(names.values()))}
    if len(groups) <= len(shares) or sum(max(1, round(s * len(names))) for s in shares.values()) >= len(names):
        images = counted(len(groups), "image is", "images are")
        raise GroundingError(f"{images} too few for these shares: none would be left for training")
    for path, classes in classes_of.items():
        group = groups[names[path]]
        group.images.update([_ALL, *set(classes)])
        if (split := (pinned or {}).get(path)) in (TRAIN, *shares):
            group.split, group.is_pinned = TRAIN if group.split == TRAIN else str(split), True
    ends = dict(zip(shares, accumulate(shares.values()), strict=True))
    for group in groups.values():
        group.split = group.split or next((name for name, end in ends.items() if group.fraction < end), TRAIN)
    _Balance(sorted(groups.values(), key=lambda group: group.fraction), shares, exact).settle()
    return {path: groups[name].split for path, name in names.items()}


class _Balance:
    """Moves groups between train and the other splits: for the rarest class first, and last for the sizes."""

    def __init__(self, groups: list[_Group], shares: Mapping[str, float], exact: bool) -> None:
        self.shares, self.exact = shares, exact
        self.members: dict[str | None, list[_Group]] = defaultdict(list)
        self.totals, self.counts = Counter[str | None](), Counter[tuple[str | None, str]]()
        for group in groups:
            for stratum, count in group.images.items():
                self.members[stratum].append(group)
                self.totals[stratum] += count
                self.counts[stratum, group.split] += count
        self.settled: set[str | None] = set()

    def settle(self) -> None:
        for stratum in sorted(self.totals, key=lambda name: (name is _ALL, self.totals[name], name)):
            for split in (*self.shares, *self.shares):  # one split may give back what another needs
                while self._improve(stratum, split):
                    pass
            self.settled.add(stratum)

    def _bounds(self, stratum: str | None, split: str) -> tuple[int, int]:
        wanted = round(self.shares[split] * self.totals[stratum], 6)
        if len(self.members[stratum]) <= list(self.shares).index(split) + 1:
            return 0, 0  # training comes first
        if self.exact and stratum is _ALL:
            return max(1, round(wanted)), max(1, round(wanted))
        slack = 1 if self.exact else 2
        return max(1, math.floor(wanted / slack)), math.ceil(wanted * slack)

    def _deviation(self, stratum: str | None, split: str, added: int = 0) -> float:
        """By how many images a class misses its share if `added` come from train. An empty split counts the most."""
        (least, most), count = self._bounds(stratum, split), self.counts[stratum, split] + added
        is_empty = 2 * (self.counts[stratum, TRAIN] == added) + (count == 0 < least)
        return max(least - count, count - most, 0) + 1e9 * is_empty

    def _improve(self, stratum: str | None, split: str) -> bool:
        if not (deviation := self._deviation(stratum, split)):
            return False
        sign = 1 if self.counts[stratum, split] < self._bounds(stratum, split)[0] else -1
        source, target = (TRAIN, split)[::sign]

        def harm(group: _Group) -> float:
            changes = [(name, sign * count) for name, count in group.images.items() if name in self.settled]
            return sum(
                max(self._deviation(name, split, added) - self._deviation(name, split), 0) for name, added in changes
            )

        free = (group for group in self.members[stratum][::sign] if group.split == source and not group.is_pinned)
        helpful = (group for group in free if self._deviation(stratum, split, sign * group.images[stratum]) < deviation)
        chosen = min(islice(helpful, _CANDIDATES), key=harm, default=None)
        if chosen is None or (harm(chosen) >= deviation and not (stratum is _ALL and (self.exact or deviation >= 1e9))):
            return False
        chosen.split = target
        for name, count in chosen.images.items():
            self.counts[name, source] -= count
            self.counts[name, target] += count
        return True
