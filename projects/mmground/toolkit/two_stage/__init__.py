"""The two-stage baselines of DQ-DETR's Table 2: extract noun phrases, then ground each alone."""
