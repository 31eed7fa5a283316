# D³: each image is asked the descriptions of its group. With split="inter", it is asked all 422.
_base_ = "../_base_/benchmark.py"

test_dataloader = dict(
    dataset=dict(type="GroundingDataset", data_root="data/d3", split="intra", keep_record=True, test_mode=True)
)
