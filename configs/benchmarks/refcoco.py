# RefCOCO, RefCOCO+ and RefCOCOg from MDETR's files: all eight splits in one run.
_base_ = "../_base_/benchmark.py"

splits = [f"{name}_{split}" for name in ("refcoco", "refcoco+") for split in ("val", "testA", "testB")]
splits += ["refcocog_val", "refcocog_test"]
shared = dict(
    type="GroundingDataset", images="data/coco/train2014", whole_caption=True, keep_record=True, test_mode=True
)
datasets = [dict(shared, ann_file=f"data/mdetr/finetune_{split}.json", dataset_name=split) for split in splits]

test_dataloader = dict(batch_size=8, dataset=dict(type="GroundingSplits", datasets=datasets))
test_evaluator = dict(type="RefAccuracyMetric", topk=1, length_bins=())
