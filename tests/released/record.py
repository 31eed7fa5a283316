"""Record what a release offers and what it writes, for the tests beside this file.

    PYTHONPATH=RELEASE/projects python tests/released/record.py tests/released/NAME

Run it with the code of that release, once. The records are never made anew with later code.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

TEXT = "the red circle and two blue squares"
NARROW = dict(embed_dims=8, feedforward_dims=8, num_heads=2)
SMALL = {
    "model.backbone.config": dict(embedding_size=4, hidden_sizes=[8]),
    "model.language_model.config": dict(hidden_size=8, intermediate_size=8, max_position_embeddings=48),
    "model.neck": dict(in_channels=8, out_channels=8),
    "train_dataloader.dataset.num_images": 4,
    "train_dataloader.batch_size": 8,
    "val_dataloader.dataset.num_images": 2,
    "train_cfg.max_epochs": 2,
}
DQ_DETR = {**SMALL, "model.encoder": NARROW, "model.bbox_head": dict(NARROW, phrase_dims=8, num_queries=8)}
PAPER = dict(text_queries=False, gaussian_attention=False, box_sampling=False, denoising=dict(num_groups=2))
CACHED = {"model.backbone.frozen": True, "model.language_model.frozen": True, "feature_cache.root": "cache"}
RUNS = {
    "extended": ("dq-detr_shapes", [DQ_DETR, CACHED, {"model.feature_augment.type": "MirrorFeatures"}]),
    "paper": ("dq-detr_shapes", [DQ_DETR, {"model.bbox_head": PAPER, "model.encoder.update_image": True}]),
    "resc": ("resc_shapes", [SMALL, {"model.bbox_head": dict(embed_dims=8, text_dims=8, hidden_dims=8)}]),
}


def answers(config, weights):
    from mmground import GroundingInferencer
    from mmground.pictures import scenes

    scenes.generate("asked", 1, 7)
    return GroundingInferencer(config, weights, "cpu")("asked/00000.png", TEXT, threshold=0)["predictions"][0][
        "predictions"
    ]


def record_run(name, folder):
    from mmdet.registry import RUNNERS
    from mmengine.config import Config

    from mmground import config_path

    base, changes = RUNS[name]
    cfg = Config.fromfile(config_path(base))
    for options in (*changes, {"work_dir": name}):
        cfg.merge_from_dict(options)
    RUNNERS.build(cfg).train()
    config = Path(name, f"{base}.py")
    folder.mkdir(parents=True)
    shutil.copy(config, folder / "config.py")
    shutil.copy(Path(name, "epoch_1.pth"), folder)
    if cfg.get("feature_cache"):
        for part in ("cache", "data"):
            shutil.make_archive(str(folder / part), "xztar", ".", part)
    found = {epoch: answers(config, Path(name, f"{epoch}.pth")) for epoch in ("epoch_1", "epoch_2")}
    (folder / "answers.json").write_text(json.dumps(found) + "\n")


def main():
    out = Path(sys.argv[1]).resolve()
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in RUNS:
            record_run(name, out / name)


if __name__ == "__main__":
    main()
