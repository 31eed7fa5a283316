# OmniLabel val: each image is asked its own list of categories and descriptions.
_base_ = "../_base_/benchmark.py"

test_dataloader = dict(
    dataset=dict(
        type="GroundingDataset", ann_file="data/omnilabel/dataset_all_val_v0.1.3.json", keep_record=True, test_mode=True
    )
)
