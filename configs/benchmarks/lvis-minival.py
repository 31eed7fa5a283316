# LVIS v1 minival: fixed AP, and that of the rare, common and frequent classes.
_base_ = "../_base_/benchmark.py"

test_dataloader = dict(
    dataset=dict(
        type="GroundingDataset",
        ann_file="data/coco/annotations/lvis_v1_minival_inserted_image_name.json",
        class_prompts=True,
        keep_record=True,
        test_mode=True,
    )
)
