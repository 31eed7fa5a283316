# ODinW-13: the AP of each set, and their mean.
_base_ = "../_base_/benchmark.py"

test_dataloader = dict(
    dataset=dict(type="GroundingDataset", data_root="data/odinw", split="val", keep_record=True, test_mode=True)
)
