# The second row of DQ-DETR's Table 5: as many single queries as DQ-DETR has in its 100 pairs.
_base_ = "mdetr_r50_4xb4-24e_flickr30k.py"

model = dict(num_queries=200)
