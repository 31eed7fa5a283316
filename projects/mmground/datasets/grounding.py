"""The dataset class over every format."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS
from mmengine.dataset import force_full_init
from mmengine.logging import print_log

from mmground.errors import GroundingError, counted
from mmground.formats import Record, Records, read_records
from mmground.formats.class_lists import class_prompts as prompts_of
from mmground.formats.records import ImageFolders, ImageList, Source, group_by_image
from mmground.utils.files import PathLike
from mmground.utils.images import check_stated_size, image_size


@DATASETS.register_module()
class GroundingDataset(BaseDetDataset):
    """One image and one caption a sample, from any file or folder that `read_records` recognises.

    A sample is a record of `read_records`, passed through the pipeline.

    Args:
        ann_file: The annotation file or folder; `data_root` itself when empty.
        data_root: Goes before `ann_file` and `images` where they are relative. Paths in `exclude_images` are looked
            for under it first, then in the working directory.
        images: The image folder, or one for each `data_source`. mmdet's `data_prefix=dict(img=...)` works too.
        split, view, boxes, whole_caption, exclude_images, dataset_name, skip_bad_samples, shuffle_images, masks:
            See `mmground.formats.read_records`.
        class_prompts: For data whose phrases are class names: give each class a prompt of its own. True uses its
            name; a mapping gives some classes other words.
        keep_record: Hand each whole record to the metrics, as `BenchmarkMetric` and `RefMaskMetric` need.
        kwargs: mmdet's own, such as `pipeline`, `test_mode` and `indices`. Samples without boxes are kept, unless
            `filter_cfg=dict(filter_empty_gt=True)`.
    """

    _fully_initialized: bool

    def __init__(
        self,
        ann_file: PathLike = "",
        data_root: PathLike | None = None,
        split: str | None = None,
        images: ImageFolders = None,
        view: str = "caption",
        boxes: str = "separate",
        whole_caption: bool = False,
        exclude_images: ImageList | None = None,
        dataset_name: str | None = None,
        skip_bad_samples: bool = False,
        shuffle_images: int | None = None,
        data_prefix: Mapping[str, str] | None = None,
        class_prompts: bool | Mapping[str, str] = False,
        keep_record: bool = False,
        masks: bool = False,
        **kwargs: Any,
    ) -> None:
        from mmground.datasets.pipelines import keep_labels_true  # inference needs none of it

        root = os.fspath(data_root or "")
        images = images or (data_prefix or {}).get("img") or None
        if isinstance(images, Mapping):
            images = {name: os.path.join(root, folder) for name, folder in images.items()}
        elif images is not None:
            images = os.path.join(root, images)
        self.read_options: dict[str, Any] = dict(split=split, images=images, view=view, boxes=boxes, masks=masks)
        self.read_options.update(whole_caption=whole_caption, dataset_name=dataset_name, shuffle_images=shuffle_images)
        self.read_options.update(exclude_images=_under_root(exclude_images, root), skip_bad_samples=skip_bad_samples)
        self.class_prompts, self.keep_record, self.skipped = class_prompts, keep_record, set[str]()
        self.source: Source | None = None
        kwargs["pipeline"] = with_grounding_loader(kwargs.get("pipeline", []))
        self._image_numbers = np.zeros(0, np.int64)
        super().__init__(ann_file=os.fspath(ann_file or ""), data_root=root, data_prefix={}, **kwargs)
        keep_labels_true(self, [self])

    def load_data_list(self) -> Sequence[Record]:
        """The records. A subclass may return any sequence of them."""
        if not (self.ann_file or self.data_root):
            raise GroundingError("GroundingDataset needs `ann_file` or `data_root`")
        records = read_records(self.ann_file or self.data_root, **self.read_options)
        self.source = records.source
        for note in records.notes:
            print_log(note, "current")
        if self.read_options["skip_bad_samples"]:
            records = _with_sound_images(records)
        if classes := records.source and records.source.classes:
            if tuple(self._metainfo.get("classes") or classes) != classes:
                raise GroundingError(f"{self.ann_file}: metainfo's classes must be the file's categories, in order")
            self._metainfo["classes"] = classes
        return records

    def full_init(self) -> None:
        """Take over the reader's buffer: a list of a million dicts would not fit beside it."""
        if self._fully_initialized:
            return
        loaded = self.load_data_list()
        records = loaded if isinstance(loaded, Records) else Records.pack(loaded)
        if self.filter_cfg and not self.test_mode:
            kept = Records.pack(filter(self._passes_filter, records))
            total = counted(len(records), "sample")
            print_log(f"filter_cfg left out {len(records) - len(kept):,} of {total}", "current")
            records = kept
        if self._indices is not None:
            records = Records.pack(records[row] for row in _rows(self._indices, len(records)))
        self._image_numbers = records.image_numbers
        if self.serialize_data:
            self.data_bytes, self.data_address = records.data, records.ends
        else:
            self.data_list = list(records)
        self._fully_initialized = True

    def _passes_filter(self, record: Record) -> bool:
        if self.filter_cfg.get("filter_empty_gt") and all(item["ignore_flag"] for item in record["instances"]):
            return False
        return all(
            side is None or side >= self.filter_cfg.get("min_size", 0) for side in (record["width"], record["height"])
        )

    def get_data_info(self, idx: int) -> Record:
        """A record, with the size taken from the image where the file gives none."""
        record = super().get_data_info(idx)
        if record.get("width") is None or record.get("height") is None:
            with contextlib.suppress(GroundingError):  # loading the image reports it, with the sample's name
                width, height = image_size(record["img_path"])
                record.update(width=record.get("width") or width, height=record.get("height") or height)
        if self.class_prompts:
            known = self.class_prompts if isinstance(self.class_prompts, Mapping) else {}
            record["class_prompts"] = prompts_of(record, known)
        return {**record, "record": record} if self.keep_record else record

    def prepare_data(self, idx: int) -> Any:
        """With `skip_bad_samples`, training draws another sample in place of one whose image is damaged."""
        try:
            return super().prepare_data(idx)
        except GroundingError as error:
            if self.test_mode or not self.read_options["skip_bad_samples"]:
                raise
            if str(error) not in self.skipped:
                self.skipped.add(str(error))
                print_log(f"Skipped ({len(self.skipped)} so far in this process): {error}", "current", logging.WARNING)
            return None

    @force_full_init
    def image_groups(self) -> list[list[int]]:
        """The indices of each image's samples."""
        return group_by_image(self._image_numbers)

    def image_paths(self) -> list[str]:
        """The path of each image, once."""
        return [BaseDetDataset.get_data_info(self, rows[0])["img_path"] for rows in self.image_groups()]

    def get_subset_(self, indices: int | Sequence[int]) -> None:
        super().get_subset_(indices)
        self._image_numbers = self._image_numbers[_rows(indices, len(self._image_numbers))]

    def get_subset(self, indices: int | Sequence[int]) -> "GroundingDataset":
        subset = super().get_subset(indices)
        subset._image_numbers = self._image_numbers[_rows(indices, len(self._image_numbers))]
        return subset


def with_grounding_loader(pipeline: Sequence[Any]) -> list[Any]:
    """A bare `LoadImageFromFile`, which mmdet's inferencer needs in a test pipeline, means our own loader."""
    return [
        {"type": "mmdet.LoadGroundingImage"} if step == {"type": "LoadImageFromFile"} else step for step in pipeline
    ]


def _with_sound_images(records: Records) -> Records:
    """The records whose image exists and has the stated size, according to its header."""
    size_of, faults = lru_cache(maxsize=4096)(image_size), []

    def is_sound(record: Record) -> bool:
        try:
            check_stated_size((record["width"], record["height"]), *size_of(record["img_path"]), record["img_path"])
        except GroundingError as error:
            faults.append(str(error))
            return False
        return True

    kept = replace(Records.pack(filter(is_sound, records)), source=records.source)
    if not kept:
        raise GroundingError(f"no sample has a sound image: {faults[0]}")
    if faults:
        skipped = counted(len(faults), "sample for its image", "samples for their image")
        print_log(f"Skipped {skipped}, such as: {faults[0]}", "current", logging.WARNING)
    return kept


def _rows(indices: int | Sequence[int], count: int) -> list[int]:
    """mmengine's `indices`: a list of rows, the first n, or the last -n."""
    if isinstance(indices, int):
        return list(range(count)[:indices] if indices >= 0 else range(count)[indices:])
    return list(indices)


def _under_root(item: Any, root: str) -> Any:
    if isinstance(item, Mapping):
        return {key: value if key == "split" else _under_root(value, root) for key, value in item.items()}
    if isinstance(item, (list, tuple, set)):
        return [_under_root(part, root) for part in item]
    if isinstance(item, (str, os.PathLike)) and os.path.exists(joined := os.path.join(root, item)):
        return joined
    return item
