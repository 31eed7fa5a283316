# Roboflow 100, or any folder of its COCO exports, or one export: the AP of each set, and their mean.
_base_ = "../_base_/benchmark.py"

test_dataloader = dict(
    dataset=dict(
        type="GroundingDataset",
        data_root="data/rf100",
        split="val",
        class_prompts=True,
        keep_record=True,
        test_mode=True,
    )
)
