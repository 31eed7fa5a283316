"""What a user builds on `DualQueryHead`: other box losses, a matcher, and masks."""

import math

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, METRICS, TASK_UTILS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import Config
from mmengine.structures import InstanceData
from PIL import Image
from pycocotools import mask as coco_mask

from dq_detr.extensions.mask_head import mask_targets
from dq_detr.losses import Criterion
from dq_detr.matcher import Matcher
from dq_detr.memory import unpadded
from mmground import GroundingError
from mmground.models import ImageFeatures
from mmground.models.masks import paste_masks
from mmground.models.matching import Matches
from mmground.models.targets import Targets, build_targets

MASKS = {"bbox_head.type": "RefMaskHead"}


def pixels(count=1):
    return torch.randn(count, 3, 64, 96, generator=torch.Generator().manual_seed(1))


def with_masks(sample):
    """Each mask fills its box."""
    masks = np.zeros((len(sample.gt_instances), *sample.img_shape), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, sample.gt_instances.bboxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    sample.gt_instances.masks = BitmapMasks(masks, *sample.img_shape)
    return sample


@pytest.mark.parametrize("boxes", [3, 0])
def test_mmdets_l1_and_giou_losses_equal_the_defaults(build, sample, boxes):
    def losses(overrides):
        return build(overrides).loss(pixels(2), [sample(boxes=boxes), sample(shape=(64, 64), boxes=min(boxes, 1))])

    named = {"bbox_head.loss_bbox": dict(type="L1Loss"), "bbox_head.loss_iou": dict(type="GIoULoss")}
    default, doubled = losses({}), losses({"bbox_head.loss_iou": dict(type="GIoULoss", loss_weight=4.0)})
    torch.testing.assert_close(losses(named), default, atol=1e-3, rtol=1e-3)
    for name in ("loss_iou", "d0.loss_iou", "dn_loss_iou"):
        torch.testing.assert_close(doubled[name], 2 * default[name], atol=1e-3, rtol=1e-3)


def test_ciou_is_measured_in_pixels(build, sample):
    """In a 200x100 image the box is (0, 0, 40, 20) and the truth (0, 0, 20, 20). mmdet's alpha is 0 up to IoU 0.5."""
    build()
    first, truth = torch.zeros(1, 1, dtype=torch.long), torch.tensor([[[0.05, 0.1, 0.1, 0.2]]])
    tokens, samples = torch.ones(1, 1, 1, dtype=torch.bool), [sample(shape=(100, 200))]
    targets = Targets(truth, tokens, tokens[0], first[0], first[0], [1], torch.ones(()), samples)
    criterion = Criterion(loss_iou=dict(type="CIoULoss", loss_weight=1.0))
    boxes, phrases = torch.tensor([[[[0.1, 0.1, 0.2, 0.2]]]]), torch.full((1, 1, 1, 2), math.log(0.5))
    losses = criterion(boxes, phrases, targets, Matches(first[0], first, first))
    assert losses["loss_iou"].item() == pytest.approx(1 - 0.5 + 10**2 / (40**2 + 20**2), abs=1e-4)


def test_the_manuals_matcher_recipe_needs_no_no_grad(build, sample):
    @TASK_UTILS.register_module()
    class LastQueriesMatcher(Matcher):
        def costs(self, boxes, log_probabilities, targets):
            return super().costs(boxes, log_probabilities, targets) - 1000 * torch.arange(boxes.shape[2])[:, None]

    head, seen = (model := build({"bbox_head.matcher": dict(type="LastQueriesMatcher")})).bbox_head, {}

    def query_losses(features, memory, targets, matches):
        seen.update(shape=features.shape, queries=matches.query.tolist())
        return {"loss_further": torch.tensor(6.0)}

    head.query_losses = query_losses
    losses = model.loss(pixels(), [sample()])
    sum(losses.values()).backward()
    assert seen == {"shape": (2, 1, 2, 6, 32), "queries": [[3, 4, 5]] * 2}  # without the denoising queries
    assert losses["loss_further"] == 2  # divided by the three boxes


@pytest.mark.parametrize("boxes", [3, 0])
def test_the_mask_head_trains_every_parameter(build, sample, boxes):
    model = build(MASKS)
    samples = [with_masks(sample(boxes=boxes)), with_masks(sample(shape=(64, 64), boxes=min(boxes, 1)))]
    losses = model.loss(pixels(2), samples)
    sum(losses.values()).backward()
    assert (losses["loss_mask"] > 0) == (losses["loss_dice"] > 0) == bool(boxes)
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_the_mask_head_says_how_to_load_masks(build, sample):
    with pytest.raises(GroundingError, match=r"sample 'a'.*with_mask=True"):
        build(MASKS).loss(pixels(), [sample()])


def test_targets_and_maps_both_span_the_unpadded_image(build, sample):
    samples = [with_masks(sample(shape=(64, 64), boxes=1))]  # the box is (2, 4, 20, 30)
    truth = mask_targets(build_targets(samples, build().encode_texts(samples)[0]), (32, 32))
    assert truth[0, 0, 2:15, 1:10].all() and truth.sum() == 13 * 9
    columns, is_padding = torch.arange(8.0).expand(1, 1, 2, 8), torch.arange(8).expand(1, 2, 8) >= 4
    stretched = unpadded(columns, ImageFeatures((columns,), (is_padding,)))
    assert stretched[0, 0, 0, 1:7].tolist() == [0.25, 0.75, 1.25, 1.75, 2.25, 2.75]


@pytest.mark.parametrize(
    ("rescale", "shape", "box"), [(True, (32, 64), (16, 0, 32, 8)), (False, (32, 32), (8, 8, 16, 12))]
)
def test_masks_follow_the_boxes_back_to_the_photograph(rescale, shape, box):
    meta = dict(img_shape=(32, 32), ori_shape=(32, 64), scale_factor=(0.5, 0.5), pad_offset=(0, 8))
    logits = -torch.ones(1, 32, 32)
    logits[:, 8:12, 8:16] = 1
    instances, wanted = InstanceData(query_masks=logits), torch.zeros(1, *shape, dtype=torch.bool)
    paste_masks(instances, DetDataSample(metainfo=meta), rescale)
    wanted[:, box[1] : box[3], box[0] : box[2]] = True
    assert instances.keys() == ["masks"] and torch.equal(instances.masks, wanted)


@pytest.mark.parametrize("classes", [None, ["red", "square"]])
@torch.no_grad()
def test_each_box_keeps_the_mask_of_its_query(build, sample, classes):
    """A query's mask is made to have as many columns as its number, and its box that number as a size."""
    model, one = build(MASKS).eval(), sample()
    numbers = torch.arange(1.0, 7)[None, :, None]
    forward = model.bbox_head.forward

    def marked(images, texts):
        probabilities = forward(images, texts)[1]
        boxes = torch.cat([torch.full((1, 6, 2), 0.5), numbers.expand(1, 6, 2) / 96], -1)
        masks = (numbers - 0.5 - torch.arange(96))[:, :, None]
        return boxes.expand(len(probabilities), -1, -1), probabilities, masks.expand(len(probabilities), -1, -1, -1)

    model.bbox_head.forward = marked
    results = [
        model.bbox_head.predict(
            *model.encoder(model.encode_images(pixels(), [one]), model.encode_texts([one])[0]), [one]
        )[0]
    ]
    one.set_metainfo({"class_prompts": classes})
    for found in (*results, model.predict(pixels(), [one])[0].pred_instances):
        widths = (found.bboxes[:, 2] - found.bboxes[:, 0]).round().long().tolist()
        assert widths != sorted(widths) and found.masks[:, 0].sum(1).tolist() == widths


@pytest.fixture(scope="module")
def scenes(repo, build, tmp_path_factory):
    cfg = Config.fromfile(repo / "configs/demo/dq-detr_masks_shapes.py").val_dataloader.dataset
    return DATASETS.build({**cfg, "num_images": 3, "data_root": str(tmp_path_factory.mktemp("scenes"))})


def test_a_scenes_mask_is_the_coloured_pixels_in_its_box(scenes):
    for record in map(scenes.get_data_info, range(len(scenes))):
        ((left, top, right, bottom),) = (map(int, item["bbox"]) for item in record["instances"])
        wanted, image = np.zeros((64, 64), bool), np.asarray(Image.open(record["img_path"]))
        wanted[top:bottom, left:right] = np.ptp(image[top:bottom, left:right], axis=-1) > 0
        assert np.array_equal(coco_mask.decode(record["instances"][0]["mask"]), wanted)


def score(sample, masks):
    sample.pred_instances = InstanceData(bboxes=torch.ones(2, 4), scores=torch.tensor([0.1, 0.9]), masks=masks)
    metric = METRICS.build(dict(type="RefMaskMetric"))
    metric.process(None, [sample])
    return metric.evaluate(1)


@pytest.mark.parametrize("form", [torch.from_numpy, np.asarray, list, lambda masks: BitmapMasks(masks, 64, 64)])
def test_the_metric_reads_mmdets_dense_masks(scenes, form):
    sample = scenes[0]["data_samples"]
    truth = coco_mask.decode(sample.record["instances"][0]["mask"]) > 0
    scores = score(sample, form(np.stack([truth, np.ones_like(truth)])))
    assert scores == pytest.approx(dict.fromkeys(("mIoU", "oIoU"), 100 * truth.mean()))


@pytest.mark.parametrize(("masks", "cause"), [(torch.full((2, 64, 64), 0.3), "True"), (torch.ones(2, 8, 8), "height")])
def test_the_metric_refuses_logits_and_other_sizes(scenes, masks, cause):
    with pytest.raises(GroundingError, match=cause):
        score(scenes[0]["data_samples"], masks)


@pytest.mark.parametrize("part", [{"start": "TextQueries"}, {"attention": "GaussianAttention"}])
def test_a_replaced_part_of_the_papers_config_gets_only_the_documented_arguments(build, sample, part):
    model = build({f"bbox_head.{name}.type": kind for name, kind in part.items()})
    sum(model.loss(pixels(), [sample()]).values()).backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_the_papers_config_hands_its_details_to_the_papers_parts(build):
    head = build().bbox_head
    assert head.start.any_size and {layer.cross_attention.position_temperature for layer in head.layers} == {20}
