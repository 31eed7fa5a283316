# COCO val2017, with each of its 80 names asked as a class.
_base_ = "../_base_/benchmark.py"

test_dataloader = dict(
    dataset=dict(
        type="GroundingDataset",
        ann_file="data/coco/annotations/instances_val2017.json",
        class_prompts=True,
        keep_record=True,
        test_mode=True,
    )
)
