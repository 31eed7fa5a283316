import pytest
import torch
from mmdet.structures.bbox import bbox_overlaps

from open_vocab.candidates import mutual_overlaps


@pytest.mark.parametrize("seed", range(3))
def test_mutual_overlaps_are_those_of_mmdet(seed):
    boxes = torch.rand(3, 40, 2, 2, generator=torch.Generator().manual_seed(seed)).sort(2).values.flatten(2)
    boxes[:, :2] = 0
    torch.testing.assert_close(mutual_overlaps(boxes), bbox_overlaps(boxes, boxes), atol=1e-6, rtol=0)
