# A shipped config with another backbone. `mmground configs dq-detr_shapes --out-dir shipped` writes the base.
_base_ = "shipped/demo/dq-detr_shapes.py"
custom_imports = dict(imports=["my_parts"])

model = dict(backbone=dict(_delete_=True, type="PlainConvNet", width=32), neck=dict(in_channels=32))
