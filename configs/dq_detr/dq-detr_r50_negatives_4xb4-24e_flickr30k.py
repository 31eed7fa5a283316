# Half of the captions get phrases for things that are not in the image.
_base_ = "dq-detr_r50_4xb4-24e_flickr30k.py"

negatives = dict(type="AddNegativePhrases", source=dict(path=_base_.data_root, split="train"), prob=0.5)
train_dataloader = dict(dataset=dict(pipeline=[*_base_.train_pipeline[:-1], negatives, _base_.train_pipeline[-1]]))
