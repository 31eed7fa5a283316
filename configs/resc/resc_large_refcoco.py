# ReSC-Large: 512 pixels, YOLOv3's stride-16 map, and a ConvLSTM over the rounds.
_base_ = "resc_base_refcoco.py"

model = dict(neck=dict(strides=[16]), bbox_head=dict(conv_lstm=True))

train_pipeline, test_pipeline = _base_.large_train_pipeline, _base_.large_test_pipeline
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(
    dataset=dict(
        datasets=[dict(dataset, pipeline=test_pipeline) for dataset in _base_.test_sets], pipeline=test_pipeline
    )
)
