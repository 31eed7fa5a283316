# Table 5's last row at the size of the small model, for a few minutes on a CPU.
_base_ = "../dq-detr_tiny_flickr30k.py"

train_cfg = dict(max_epochs=1)
train_dataloader = dict(batch_size=25, dataset=dict(indices=5000))
