"""The rule for mmdet's transforms: which of them keep a text true of its boxes.

A class list that every sample shares, and that names no side, stays true under any of them. Any other text may name
a side, a position or a colour, and belongs to one image, so only the transforms listed here may touch its image.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from mmcv.transforms import Compose
from mmdet.datasets.transforms import LoadTextAnnotations, PackDetInputs, RandomFlip, RandomSamplingNegPos

from mmground.datasets.mmdet_data import NegPosAdapter, class_names
from mmground.datasets.transforms import AddNegativePhrases, GroundingFlip, SampleClasses
from mmground.datasets.transforms.flip import swap_sides
from mmground.datasets.transforms.loading import META_KEYS
from mmground.errors import GroundingError

_KEEP_CAPTIONS_TRUE = {
    *("LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "LoadEmptyAnnotations", "LoadProposals"),
    *("InferencerLoader", "FilterAnnotations", "GTBoxSubOne_GLIP", "Normalize", "PackDetInputs"),
    *("Resize", "FixScaleResize", "FixShapeResize", "ResizeShortestEdge", "RandomResize", "RandomChoiceResize"),
    *("Pad", "Expand", "RandomCrop", "MinIoURandomCrop", "RandomShift", "TranslateX", "TranslateY"),
    *("Brightness", "Contrast", "Sharpness"),
    *("Compose", "RandomChoice", "RandomApply", "RandomOrder", "AutoAugment", "RandAugment"),  # their steps are checked
}


def keep_labels_true(dataset: Any, sources: Sequence[Any]) -> None:
    """Adapt mmdet's steps in a built data set's pipeline to the text, or refuse them. Other steps are left alone.

    Args:
        dataset: A data set, or a wrapper with a `pipeline` of its own.
        sources: The data sets whose records it gives.
    """
    earlier = (steps[row] for source in sources if source is not dataset for steps, row in _places(source.pipeline))
    is_rewritten = any(map(_rewrites_text, earlier))
    for steps, row in _places(dataset.pipeline):
        step, kind = steps[row], type(steps[row])
        if isinstance(step, PackDetInputs):
            step.meta_keys = tuple(dict.fromkeys((*step.meta_keys, *META_KEYS)))
        elif kind is RandomFlip and step.direction == "horizontal" and isinstance(step.prob, float | int):
            steps[row] = GroundingFlip(step.prob)
        elif kind is RandomSamplingNegPos:
            steps[row] = NegPosAdapter(step)
        elif kind is LoadTextAnnotations:  # the record has its phrases already
            steps[row] = Compose([])
        elif _may_falsify_captions(kind) and (is_rewritten or not _share_a_class_list(sources)):
            raise GroundingError(
                f"{kind.__name__} could make a text false of its boxes, by mixing images, turning them or changing "
                "their colours. It is allowed only while all samples have one class list, which names no side. Use "
                "GroundingFlip, BoxKeepingAffine, BoxKeepingCrop or RandomSaturationValue, or a transform of your own "
                "that also edits the text"
            )
        is_rewritten |= _rewrites_text(steps[row])


def _places(pipeline: Any) -> Iterator[tuple[list[Any], int]]:
    """The list and the row of each step in running order, those inside wrappers such as `RandomChoice` included."""
    steps = pipeline if isinstance(pipeline, list) else getattr(pipeline, "transforms", None)
    if isinstance(steps, list):
        for row in range(len(steps)):
            yield steps, row
            yield from _places(steps[row])
    elif steps is not None:
        yield from _places(steps)


def _may_falsify_captions(kind: type) -> bool:
    return kind.__module__.split(".")[0] in ("mmcv", "mmdet") and kind.__name__ not in _KEEP_CAPTIONS_TRUE


def _rewrites_text(step: Any) -> bool:
    return isinstance(step, NegPosAdapter | SampleClasses | AddNegativePhrases)


def _share_a_class_list(sources: Sequence[Any]) -> bool:
    records = (source.get_data_info(index) for source in sources for index in range(len(source)))
    first: dict[str, Any] = next(records, {})
    text = first.get("text") or ""
    is_list = not text or (class_names(first) and swap_sides(text)[0] == text)
    return bool(is_list) and all((record.get("text") or "") == text for record in records)
