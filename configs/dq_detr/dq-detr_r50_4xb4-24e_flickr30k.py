# The paper's base setting, and the last row of its Table 5.
_base_ = [
    "../_base_/models/dq-detr_r50.py",
    "../_base_/datasets/flickr30k_detr.py",
    "../_base_/schedules/dq-detr_24e.py",
    "../_base_/default_runtime.py",
]
