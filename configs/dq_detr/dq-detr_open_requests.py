# The second stage of the bundled model dq-detr-open, which learns requests and changes no weight of the first stage.
# Run tools/make_expressions.py on this config first: projects/mmground/bundled/dq-detr-open/README.md.
_base_ = ["../_base_/models/dq-detr_open.py", "../_base_/datasets/expressions.py"]

load_from = "work_dirs/dq-detr_open/epoch_3.pth"
expressions = dict(flickr=dict(samples=7), everyday=dict(samples=14))
train_dataloader = _base_.train_dataloader
train_dataloader.dataset.datasets[0].ann_file = "data/expressions/flickr_requests.jsonl"
train_dataloader.dataset.datasets[1].ann_file = "data/expressions/everyday_requests.jsonl"
rates = {"text_neck": 0.0, "text_neck.requests": 3e-3, "text_neck.roles": 3e-3, "neck": 0.0, "bbox_head": 0.0}
optim_wrapper = dict(paramwise_cfg=dict(lr=rates))
score_threshold = 0.35
