# Flickr30k Entities val for a model that is only tested. A config sets the data set's `pipeline`.
test_dataloader = dict(
    batch_size=5,
    num_workers=2,
    pin_memory=True,
    sampler=dict(type="ImageGroupSampler", shuffle=False),
    dataset=dict(type="GroundingDataset", data_root="data/flickr30k", split="val", test_mode=True),
)
test_cfg = dict(type="GroundingTestLoop")
test_evaluator = [dict(type="CMAPMetric"), dict(type="PhraseRecallMetric")]
