# Table 3 in under a minute each, on the small model's cached features. The other configs here change one part of this.
_base_ = "../resc_tiny_flickr30k.py"

model = dict(bbox_head=dict(round_heads=None, diversity_weight=0.125, coverage_weight=0.125))
train_cfg = dict(max_epochs=1)
train_dataloader = dict(batch_size=20, dataset=dict(indices=2000))
