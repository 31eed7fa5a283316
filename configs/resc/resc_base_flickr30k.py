# ReSC-Base on Flickr30k Entities. Each phrase is a query of its own, with the hull of its boxes as the answer.
_base_ = [
    "../_base_/models/resc_base.py",
    "../_base_/datasets/resc_loaders.py",
    "../_base_/schedules/resc_100e.py",
    "../_base_/default_runtime.py",
]

anchors = [(352, 294), (369, 169), (209, 263), (204, 132), (124, 205), (82, 121), (137, 71), (55, 58), (29, 26)]
model = dict(bbox_head=dict(boxes=dict(anchors=anchors)))

phrases = dict(data_root="data/flickr30k", view="phrase", boxes="merged")
train_dataloader = dict(dataset=dict(phrases, split="train"))
val_dataloader = dict(dataset=dict(phrases, split="val"))
test_dataloader = dict(dataset=dict(_base_.val_dataloader.dataset, **phrases, split="test"))

val_evaluator = [dict(type="RefAccuracyMetric")]
test_evaluator = val_evaluator
default_hooks = dict(checkpoint=dict(save_best="Acc@0.5", rule="greater"))
