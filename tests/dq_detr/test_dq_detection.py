import pytest
from mmengine.config import Config
from mmengine.registry import RUNNERS


@pytest.mark.slow
def test_a_small_model_overfits_the_coco_sample(repo, real_data, tmp_path):
    cfg = Config.fromfile(repo / "configs/dq_detr/dq-detr_tiny_flickr30k.py")
    coco = dict(data_root=str(real_data / "formats/coco"), ann_file="instances_val2017.json", split=None)
    cfg.merge_from_dict(
        dict(
            work_dir=str(tmp_path),
            feature_cache=dict(root=str(tmp_path / "cache")),
            model=dict(feature_augment=None, test_cfg=dict(mode="detection"), bbox_head=dict(num_queries=30)),
            train_dataloader=dict(batch_size=5, dataset=coco),
            val_dataloader=dict(batch_size=5, dataset=coco),
            val_evaluator=[dict(type="CocoMetric", ann_file=f"{coco['data_root']}/{coco['ann_file']}")],
            train_cfg=dict(max_epochs=40, val_interval=100),
            default_hooks=dict(checkpoint=None),
        )
    )
    runner = RUNNERS.build(cfg)
    runner.train()
    assert runner.val()["coco/bbox_mAP_50"] >= 0.5
