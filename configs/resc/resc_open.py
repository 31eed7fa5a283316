# The bundled model resc-open. Run tools/make_expressions.py first: projects/mmground/bundled/resc-open/README.md.
_base_ = ["../_base_/models/resc_open.py", "../_base_/datasets/expressions.py"]

score_threshold = 0.4
