import copy

import pytest
import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config
from torch import nn

from mmground.engine.conv_bn_fusion import FusedStages, conv_norm_pairs
from mmground.models.probes import run_stages
from mmground.runtime.fast import build_stages


def batch_norms(model):
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


@torch.no_grad()
def assert_same_results(stages, model, inputs):
    for value, expected in zip(run_stages(stages, *inputs), run_stages(model, *inputs), strict=True):
        torch.testing.assert_close(value, expected, atol=1e-4, rtol=0)


RESNET = dict(_delete_=True, type="ResNet", depth=18, base_channels=4, out_indices=(3,))


@pytest.mark.parametrize(("name", "options"), [("dq-detr", {}), ("resc", {}), ("resc", {"model.backbone": RESNET})])
def test_the_copy_is_folded_and_the_model_untouched(name, options, build, batch):
    model, _ = build(name, options)
    model.train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    stages = build_stages(model)

    assert batch_norms(model) > 0 == batch_norms(stages.model)
    assert stages.layout == torch.channels_last
    assert model.training and model.language_model.model.training
    assert torch.equal(random_state, torch.get_rng_state())
    assert list(before) == list(model.state_dict())
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[key]) and tensor.stride() == before[key].stride()
    assert next(stages.model.language_model.parameters()) is next(model.language_model.parameters())
    model.eval()
    assert_same_results(stages, model, batch(model))


def test_only_a_norm_straight_after_its_convolution_is_paired():
    convs, norms = [nn.Conv2d(2, 2, 1) for _ in range(4)], [nn.BatchNorm2d(2).eval() for _ in range(3)]
    model = nn.Sequential(
        *(convs[0], norms[0]),
        *(convs[1], nn.ReLU(inplace=True), norms[1]),
        *(convs[2], norms[2], convs[3], norms[2]),
    )
    pixels = torch.randn(4, 2, 5, 5, generator=torch.Generator().manual_seed(0)) * 50
    assert conv_norm_pairs(model, lambda: model(pixels)) == [(convs[0], norms[0])]


def test_a_fold_that_changes_the_results_is_dropped(build, batch):
    class ReadsBoth(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(48, 48, 1), nn.BatchNorm2d(48)
            self.norm.running_var.fill_(0.1)

        def forward(self, cells):
            raw = self.conv(cells)
            return self.norm(raw) + raw

    model, _ = build("resc")
    model.neck.merge = ReadsBoth().eval()
    stages = build_stages(model)
    assert batch_norms(stages.model) == batch_norms(model)
    assert_same_results(stages, model, batch(model))


def test_the_test_loop_encodes_once_and_sees_swapped_weights(build, tmp_path, monkeypatch):
    from mmengine.hooks import Hook

    from mmground.pictures import scenes

    class Swap(Hook):
        """Changes the weights when EMA would, and keeps the answers."""

        def before_test_epoch(self, runner):
            runner.model.neck.projection.bn.running_mean += 0.5
            self.samples = []

        def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.samples += outputs

    model, cfg = build("resc")
    data = scenes.generate(tmp_path, 5, seed=1, kind="referring")
    dataset = dict(type="GroundingDataset", ann_file=str(data), pipeline=cfg.test_dataloader.dataset.pipeline)
    cfg.test_dataloader.batch_size = 3
    cfg.test_dataloader.dataset = {**dataset, "test_mode": True}
    cfg.work_dir = str(tmp_path / "run")
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")
    counts = {"extract_feat": [], "encode_tokens": []}
    for name, seen in counts.items():
        original = getattr(FusedStages, name)

        def counted(self, inputs, original=original, seen=seen):
            seen.append(len(getattr(inputs, "ids", inputs)))
            return original(self, inputs)

        monkeypatch.setattr(FusedStages, name, counted)
    runner, hook = RUNNERS.build(cfg), Swap()
    runner.model.load_state_dict(model.state_dict())
    runner.register_hook(hook)
    assert "Acc@0.5" in runner.test()

    probes = 2  # the copy is checked before and after folding
    assert len(hook.samples) == 20
    assert sum(counts["extract_feat"][probes:]) == 5
    assert sum(counts["encode_tokens"][probes:]) == len({text for s in hook.samples for text in model.queries(s)})
    found = [sample.pred_instances for sample in hook.samples]
    with torch.no_grad():
        plain = [s.pred_instances for batch in runner.test_dataloader for s in runner.model.test_step(batch)]
    for instances, expected in zip(found, plain, strict=True):
        torch.testing.assert_close(instances.bboxes, expected.bboxes, atol=1e-4, rtol=0)
        torch.testing.assert_close(instances.scores, expected.scores, atol=1e-4, rtol=0)
