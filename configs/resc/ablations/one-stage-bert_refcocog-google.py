# One-Stage-BERT's network: [CLS] as the query, and three maps with three anchors each. The recipe is ReSC's.
_base_ = "one-stage-bert-star_refcocog-google.py"

smallest_first = _base_.model.bbox_head.boxes.anchors[::-1]
model = dict(
    neck=dict(strides=[8, 16, 32]), bbox_head=dict(num_levels=3, pooling="cls", boxes=dict(anchors=smallest_first))
)
