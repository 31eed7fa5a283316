# MDETR-R101 on its authors' files of refcocog, under their test: a GIoU of at least 0.5.
_base_ = "mdetr_r101_flickr30k.py"

expressions = dict(type="GroundingDataset", images="data/coco/train2014", whole_caption=True, test_mode=True)
test_sets = [
    dict(
        expressions,
        ann_file=f"data/mdetr/finetune_refcocog_{split}.json",
        dataset_name=split,
        pipeline=_base_.test_pipeline,
    )
    for split in ("val", "test")
]
test_dataloader = dict(
    dataset=dict(_delete_=True, type="GroundingSplits", datasets=test_sets, pipeline=_base_.test_pipeline)
)
test_evaluator = [dict(type="RefAccuracyMetric", iou_type="giou")]
