"""Every config of the paper on real files: narrow by default, and at the paper's size under `-m slow`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import RUNNERS

import dq_detr.extensions

CONFIGS = sorted(path.name for path in (Path(__file__).parents[2] / "configs/dq_detr").glob("dq-detr_r*.py"))
SPLITS = [f"{name}_{split}" for name in ("refcoco", "refcoco+") for split in ("val", "testA", "testB")]
SPLITS += ["refcocog_val", "refcocog_test"]


@pytest.fixture(scope="module")
def project(real_data, tmp_path_factory):
    """A folder laid out as the configs expect, with one real photograph standing in for each split."""
    root = tmp_path_factory.mktemp("project")
    data = root / "data"
    for folder in ("flickr30k", "mdetr", "coco/annotations", "gqa"):
        (data / folder).mkdir(parents=True)
    for part in ("Annotations", "Sentences", "flickr30k-images"):
        (data / "flickr30k" / part).symlink_to(real_data / "flickr_val" / part)
    photographs = (real_data / "flickr_val/val_with_images.txt").read_text().split()
    for split, photograph in zip(("train", "val", "test"), photographs, strict=False):
        (data / f"flickr30k/{split}.txt").write_text(photograph)

    for folder in ("coco/train2014", "gqa/images"):
        (data / folder).symlink_to(real_data / "formats/mdetr/images")
    source = json.loads((real_data / "formats/mdetr/final_flickr_separateGT_val.json").read_text())

    def write(name, caption, **fields):
        boxes = [box for box in source["annotations"] if box["image_id"] == caption["id"]][:1]
        entry = {key: value for key, value in caption.items() if key != "tokens_positive_eval"}
        (data / f"mdetr/{name}.json").write_text(json.dumps(dict(source, images=[entry | fields], annotations=boxes)))

    write("final_mixed_train", source["images"][0], data_source="vg")
    for name in ("refcoco", "refcoco+", "refcocog"):
        write(f"finetune_{name}_train", source["images"][0], dataset_name=name)
    for split in SPLITS:
        write(f"finetune_{split}", source["images"][-1], dataset_name=split.split("_")[0])

    for split in ("train2017", "val2017"):
        (data / "coco" / split).symlink_to(real_data / "formats/coco/val2017")
        shutil.copy(
            real_data / "formats/coco/instances_val2017.json", data / f"coco/annotations/instances_{split}.json"
        )
    return root


def prepare(repo, name, root):
    cfg = Config.fromfile(repo / "configs/dq_detr" / name)
    cfg.merge_from_dict(
        {
            "work_dir": str(root / "work"),
            "load_from": None,
            "log_level": "ERROR",
            "model.backbone.init_cfg": None,
            "model.language_model.pretrained": False,
            "model.warm_start": None,
            "train_dataloader.batch_size": 1,
            "train_dataloader.num_workers": 0,
            "test_dataloader.num_workers": 0,
        }
    )
    dataset = cfg.test_dataloader.dataset
    for part in dataset.get("datasets", [dataset]):
        part.indices = 1
    return cfg


def shrink_images(node):
    if isinstance(node, dict):
        node.update({key: value for key, value in dict(scale=(160, 96), scales=[(96, 160)]).items() if key in node})
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        shrink_images(child)


@pytest.mark.parametrize("size", ["narrow", pytest.param("paper", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_trains_and_tests(repo, project, narrow, monkeypatch, name, size):
    monkeypatch.chdir(project)
    cfg = prepare(repo, name, project)
    shrink_images([cfg.train_dataloader, cfg.test_dataloader])
    if size == "narrow":
        monkeypatch.setattr(Config, "pretty_text", "")  # formatting the config for the log takes longer than the steps
        channels = [16, 32, 64][-len(cfg.model.neck.in_channels) :]
        num_queries = cfg.model.bbox_head.num_queries  # real captions need more than the narrow model has
        cfg.merge_from_dict(dict(model=narrow))
        cfg.model.bbox_head.num_queries = num_queries
        cfg.model.neck.in_channels = channels
        cfg.model.language_model.pretrained = False
    cfg.optim_wrapper.accumulative_counts = 1
    runner = RUNNERS.build(cfg)
    model, optimiser = runner.model.train(), runner.build_optim_wrapper(runner.optim_wrapper)
    before = model.bbox_head.box[0].weight.clone()
    losses = model.train_step(next(iter(runner.train_dataloader)), optimiser)
    assert losses["loss"].isfinite() and not torch.equal(model.bbox_head.box[0].weight, before)

    scores = runner.test()
    if "refcoco" in name:
        assert {f"{split}/Acc@0.5" for split in SPLITS} <= scores.keys()
    elif "coco" in name:
        assert "coco/bbox_mAP_50" in scores
    elif "r101" in name and "mdetr-start" not in name:
        assert {f"{split}/{kind}/R@10" for split in ("val", "test") for kind in ("any_box", "merged_box")} <= set(
            scores
        )
    else:
        assert {"CMAP50", "any_box/R@1"} <= scores.keys()


def beyond_the_paper(model):
    """The names of the extensions that a model's config holds, at any depth."""
    return {name for name in dq_detr.extensions.__all__ if f"'{name}'" in repr(model)}


def test_the_papers_configs_use_nothing_beyond_the_paper(repo):
    small = Config.fromfile(repo / "configs/dq_detr/dq-detr_tiny_flickr30k.py").model
    assert beyond_the_paper(small) == {"BoxSampler", "ContextNeck", "GaussianAttention", "TextQueries"}
    for name in CONFIGS:
        model = Config.fromfile(repo / "configs/dq_detr" / name).model
        assert beyond_the_paper(model) == ({"MultiScaleEncoder"} if "multi-scale" in name else set()), name
        assert model.encoder.get("update_image", True) and "feature_augment" not in model
        assert "full_quality_iou" not in model.bbox_head.criterion and "sum_tokens" not in model.bbox_head.matcher


@pytest.mark.slow
@torch.no_grad()
def test_at_the_papers_size_results_depend_on_neither_phrases_nor_batch(repo, project, sample):
    from mmdet.registry import MODELS

    model = MODELS.build(prepare(repo, "dq-detr_r50_4xb4-24e_flickr30k.py", project).model).eval()
    image = torch.randn(1, 3, 256, 320)
    alone = model.predict(image, [sample(shape=(256, 320), phrases=[])])[0].pred_instances
    given = model.predict(image, [sample(shape=(256, 320))])[0].pred_instances
    assert torch.equal(given.bboxes, alone.bboxes) and torch.equal(given.scores, alone.scores)
    assert given.spans == alone.spans
    longer = sample("a man in a bright striped shirt sits on the couch beside two sleeping dogs", (256, 320))
    together = model.predict(image.repeat(2, 1, 1, 1), [sample(shape=(256, 320)), longer])[0].pred_instances
    torch.testing.assert_close(together.scores, alone.scores, atol=1e-4, rtol=0)
