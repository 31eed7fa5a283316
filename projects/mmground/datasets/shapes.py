"""Generated scenes as a data set."""

from functools import partial
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS

from mmground.datasets.grounding import GroundingDataset
from mmground.errors import GroundingError
from mmground.formats import Record

_SEEDS = {"train": 0, "val": 1, "test": 2}


@DATASETS.register_module()
class ShapesDataset(GroundingDataset):
    """Synthetic scenes of coloured shapes with captions, generated on first use in a folder under `data_root`.

    Ranks that start together write the same bytes, each file in one step, so they need no lock.

    Args:
        split: "train", "val" or "test", each with scenes of its own.
        num_images: How many scenes; each has four captions.
        kind, size: As in `mmground.pictures.scenes.generate`.
        kwargs: As in `GroundingDataset`; `shuffle_images=0` gives the captions the wrong pictures, as a control.
    """

    def __init__(
        self,
        split: str = "train",
        num_images: int = 2000,
        kind: str = "phrases",
        size: int = 64,
        data_root: str = "data/shapes",
        **kwargs: Any,
    ) -> None:
        from mmground.pictures import scenes

        if split not in _SEEDS:
            raise GroundingError(f"ShapesDataset: the split is one of {', '.join(_SEEDS)}, not {split!r}")
        folder = Path(data_root, f"{kind}_{split}_{num_images}x{size}px")
        if not (folder / scenes.ANNOTATIONS).is_file():
            scenes.generate(folder, num_images, _SEEDS[split], kind, size)
        self.object_masks = partial(scenes.object_masks, seed=_SEEDS[split], kind=kind, size=size)
        super().__init__(ann_file=str(folder / scenes.ANNOTATIONS), **kwargs)

    def get_data_info(self, idx: int) -> Record:
        """A record. With `masks=True`, each instance that is one object has its `mask`."""
        record = super().get_data_info(idx)
        if self.read_options["masks"]:
            masks = self.object_masks(int(record["img_id"].partition("-")[0]))
            for item in record["instances"]:
                item["mask"] = masks.get(tuple(item["bbox"]))
        return record
