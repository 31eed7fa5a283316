import gc
import json
import os
import shutil

import numpy as np
import pytest
import torch
from mmengine.config import Config

import dq_detr  # noqa: F401
from mmground import GroundingError
from mmground.pictures import scenes

# isort: split
from mmdet.registry import DATASETS, MODELS
from mmengine.dataset import pseudo_collate
from mmengine.registry import init_default_scope

from mmground.engine.feature_cache import with_feature_cache
from mmground.models import MirrorFeatures
from mmground.models.stored import stored_images

RESIZE = dict(type="Resize", scale=(48, 64), keep_ratio=False, backend="pillow", interpolation="bicubic")


@pytest.fixture
def cfg(repo, tmp_path):
    init_default_scope("mmdet")
    scenes.generate(tmp_path / "scenes", 3, 0)
    cfg = Config.fromfile(repo / "configs/demo/dq-detr_shapes.py")
    cfg.model.backbone.frozen = cfg.model.language_model.frozen = True
    cfg.feature_cache = dict(root=str(tmp_path / "cache"))
    return cfg


def build(cfg, seed=0):
    torch.manual_seed(seed)
    return MODELS.build(cfg.model).eval()


def loader(folder, *steps):
    pipeline = [dict(type="LoadGroundingImage"), dict(type="LoadAnnotations"), *steps, dict(type="PackGroundingInputs")]
    return dict(dataset=dict(type="GroundingDataset", ann_file=str(folder / scenes.ANNOTATIONS), pipeline=pipeline))


def batch_of(dataset):
    np.random.seed(0)
    return pseudo_collate([dataset[index] for index in range(len(dataset))])


def entries(tmp_path, kind):
    return sorted((tmp_path / "cache").glob(f"{kind}-*/*.safetensors"))


@pytest.mark.parametrize("steps", [[RESIZE], [dict(type="GroundingFlip", prob=0.5), RESIZE]])
@torch.no_grad()
def test_stored_features_are_those_of_the_raw_images(cfg, tmp_path, steps):
    model, config = build(cfg), loader(tmp_path / "scenes", *steps)
    results = []
    for dataset in (DATASETS.build(config["dataset"]), with_feature_cache(config, model, cfg)["dataset"]):
        batch = model.data_preprocessor(batch_of(dataset))
        samples = batch["data_samples"]
        images = model.encode_images(batch["inputs"], samples)
        boxes = torch.cat([sample.gt_instances.bboxes for sample in samples])
        results.append((images.per_text(images.maps[0]), model.encode_texts(samples)[0], boxes))
    assert batch["inputs"].shape[-2:] == (1, 1)
    assert len(entries(tmp_path, "image")) == 3 * len(steps)
    (raw_maps, raw_texts, raw_boxes), (maps, texts, boxes) = results
    torch.testing.assert_close(maps, raw_maps, atol=5e-3, rtol=0)
    torch.testing.assert_close(texts.features[texts.is_token], raw_texts.features[texts.is_token], atol=5e-3, rtol=0)
    assert torch.equal(boxes, raw_boxes)


def test_a_fill_goes_on_and_is_keyed_by_content_preprocessing_and_weights(cfg, tmp_path):
    model, folder = build(cfg), tmp_path / "scenes"
    encoded = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: encoded.extend(inputs[0]))

    def images_encoded(config):
        encoded.clear()
        with_feature_cache(config, model, cfg)
        return len(encoded)

    assert images_encoded(loader(folder, RESIZE)) == 3
    entries(tmp_path, "image")[0].unlink()
    assert images_encoded(loader(folder, RESIZE)) == 1
    shutil.copytree(folder, tmp_path / "moved")
    assert images_encoded(loader(tmp_path / "moved", RESIZE)) == 0
    scenes.generate(tmp_path / "other", 1, 5)
    first = json.loads((folder / scenes.ANNOTATIONS).read_text().splitlines()[0])["image"]
    shutil.copy(tmp_path / "other" / first, folder / first)
    assert images_encoded(loader(folder, RESIZE)) == 1
    assert images_encoded(loader(folder, dict(RESIZE, interpolation="bilinear"))) == 3
    next(model.backbone.parameters()).data += 1
    assert images_encoded(loader(folder, RESIZE)) == 3
    cfg.model.data_preprocessor.mean = [0, 0, 0]
    assert images_encoded(loader(folder, RESIZE)) == 3


def test_what_would_make_the_cache_wrong_is_refused(cfg, tmp_path):
    with pytest.raises(GroundingError, match="BoxKeepingCrop may change the image"):
        with_feature_cache(loader(tmp_path / "scenes", dict(type="BoxKeepingCrop")), build(cfg), cfg)
    cfg.model.backbone.frozen = False
    with_feature_cache(loader(tmp_path / "scenes", dict(type="BoxKeepingCrop")), build(cfg), cfg)
    assert entries(tmp_path, "text") and not entries(tmp_path, "image")
    cfg.model.language_model.keep_dropout = True
    with pytest.raises(GroundingError, match="needs a frozen"):
        with_feature_cache(loader(tmp_path / "scenes"), build(cfg), cfg)


def test_damaged_entries_are_filled_again_in_one_run(cfg, tmp_path):
    with_feature_cache(loader(tmp_path / "scenes"), build(cfg), cfg)
    whole = {path: path.read_bytes() for path in (*entries(tmp_path, "image"), entries(tmp_path, "text")[0])}
    for (path, content), size in zip(whole.items(), (0, 20, -1, 100), strict=True):
        path.write_bytes(content[:size])
    assert batch_of(with_feature_cache(loader(tmp_path / "scenes"), build(cfg), cfg)["dataset"])
    assert [path.stat().st_size for path in whole] == list(map(len, whole.values()))


def test_mirroring_moves_boxes_with_the_maps_and_spares_captions_about_sides(cfg, tmp_path):
    model = build(cfg)
    dataset = with_feature_cache(loader(tmp_path / "scenes"), model, cfg)["dataset"]
    samples = model.data_preprocessor(batch_of(dataset))["data_samples"][:8]
    for number, sample in enumerate(samples):
        sample.set_metainfo({"text": "the Leftmost one" if number == 5 else "a bright one"})
    before, images = [sample.gt_instances.bboxes for sample in samples], stored_images(samples)
    mirrored = MirrorFeatures(prob=1.0)(images, samples).maps[0]
    assert torch.equal(mirrored[0], images.maps[0][0].flip(-1)) and torch.equal(mirrored[1], images.maps[0][1])
    x1, y1, x2, y2 = before[0][0].tolist()
    assert samples[0].gt_instances.bboxes[0].tolist() == [64 - x2, y1, 64 - x1, y2]
    assert torch.equal(samples[4].gt_instances.bboxes, before[4])


def test_past_its_bound_the_cache_loses_the_oldest_entries_that_no_run_reads(cfg, tmp_path):
    cfg.model.language_model.frozen = False
    model, kept = build(cfg), {}
    for age, name in enumerate(("newer", "oldest", "live")):
        scenes.generate(tmp_path / name, 2, 10 + age)
        before = set(entries(tmp_path, "image"))
        live = with_feature_cache(loader(tmp_path / name), model, cfg)
        kept[name] = set(entries(tmp_path, "image")) - before
    gc.collect()
    for path in kept["oldest"]:
        os.utime(path, (1, 1))
    (notes := path.with_name("notes.txt")).write_text("mine")
    cfg.feature_cache.max_gb = 7.5 * path.stat().st_size / 1e9
    with_feature_cache(loader(tmp_path / "scenes"), model, cfg)
    assert set(entries(tmp_path, "image")) >= kept["newer"] | kept["live"] and len(entries(tmp_path, "image")) == 7

    cfg.feature_cache.max_gb = 0
    with_feature_cache(loader(tmp_path / "scenes"), model, cfg)
    assert len(entries(tmp_path, "image")) == 5 and batch_of(live["dataset"]) and notes.exists()
