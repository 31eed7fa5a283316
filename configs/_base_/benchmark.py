# A test of any model: docs/reproduce.md. The runner takes the model and its pipeline from the checkpoint, where that is
# a bundled model or a model folder, or else from `tested.model`, which is a config or a peer.
_base_ = "default_runtime.py"
custom_imports = dict(imports=["mmground.register"])

tested = dict(type="mmground.toolkit.model_zoo.tested_model:with_tested_model", model=None, trust=False)
test_dataloader = dict(batch_size=1, num_workers=2, sampler=dict(type="ImageGroupSampler", shuffle=False))
test_cfg = dict(type="GroundingTestLoop")
test_evaluator = dict(type="BenchmarkMetric")
