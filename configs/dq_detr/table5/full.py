# Table 5's last row on generated scenes of like things, with the paper's encoder and decoder.
_base_ = "../../demo/dq-detr_paper_shapes.py"

train_dataloader = dict(dataset=dict(kind="alike", num_images=4000))
val_dataloader = dict(dataset=dict(kind="alike"))
test_dataloader = dict(dataset=dict(kind="alike", split="test", num_images=500))
train_cfg = dict(max_epochs=4)
