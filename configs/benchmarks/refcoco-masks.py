# Referring masks on all eight splits of RefCOCO, RefCOCO+ and RefCOCOg: SAM 2 outlines the model's best box.
# The true masks are only in the refer toolkit's files.
_base_ = "../_base_/benchmark.py"
custom_imports = dict(imports=["mmground.register", "mmground.apis.masking"])

parts = [(name, "unc", split) for name in ("refcoco", "refcoco+") for split in ("val", "testA", "testB")]
parts += [("refcocog", "umd", "val"), ("refcocog", "umd", "test")]
shared = dict(type="GroundingDataset", images="data/coco/train2014", masks=True, keep_record=True, test_mode=True)
datasets = [
    dict(shared, ann_file=f"data/refer/{name}/refs({maker}).p", split=split, dataset_name=f"{name}_{split}")
    for name, maker, split in parts
]

test_dataloader = dict(batch_size=16, dataset=dict(type="GroundingSplits", datasets=datasets))
metrics = [dict(type="RefMaskMetric"), dict(type="RefAccuracyMetric", topk=1, length_bins=())]
test_evaluator = dict(type="MaskingEvaluator", metrics=metrics)
