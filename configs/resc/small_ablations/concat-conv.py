# Section 4.5, "Concat-Conv": concatenation in place of the modulation.
_base_ = "learner.py"

model = dict(bbox_head=dict(rounds=dict(fusion=dict(type="ConcatConvFusion"))))
