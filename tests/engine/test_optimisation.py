import pytest
import torch

from mmground.engine.scheduler import LRCurve
from mmground.errors import GroundingError

RARE_SAVES = {"default_hooks.checkpoint.interval": 19, "train_cfg.val_interval": 24}


def check_paper_corners(rates, per_step=1):
    """24 epochs of 25 steps: the text encoder warms up over 6, and the others drop at 500."""
    expected = {
        0: (1e-4, 1e-5, 0),
        3: (1e-4, 1e-5, 2.5e-5),
        6: (1e-4, 1e-5, 5e-5),
        303: (1e-4, 1e-5, 2.5e-5),
        475: (1e-4, 1e-5, 5e-5 * 125 / 594),
        499: (1e-4, 1e-5, 5e-5 * 101 / 594),
        500: (1e-5, 1e-6, 5e-5 * 100 / 594),
        599: (1e-5, 1e-6, 5e-5 / 594),
    }
    for step, values in expected.items():
        for iteration in range(max(step * per_step, min(rates)), (step + 1) * per_step):
            named = dict(zip(("default", "backbone", "language_model"), values, strict=True))
            assert rates[iteration] == pytest.approx(named, rel=1e-9), step


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_three_curves_match_the_paper_at_their_corners_also_after_a_resume(toy_runner, tmp_path, accumulation):
    options = {**RARE_SAVES, "optim_wrapper.accumulative_counts": accumulation}
    whole = toy_runner(options, size=25 * accumulation, batch=1)
    whole.train()
    check_paper_corners(whole.rates, accumulation)

    options |= {"resume": True, "load_from": str(tmp_path / "run/epoch_19.pth")}
    resumed = toy_runner(options, size=25 * accumulation, batch=1, folder="resumed")
    resumed.train()
    assert min(resumed.rates) == 475 * accumulation
    check_paper_corners(resumed.rates, accumulation)
    assert resumed.biases[max(whole.biases)] == whole.biases[max(whole.biases)]


def test_the_curves_hold_under_the_stock_runner(toy_runner):
    runner = toy_runner({**RARE_SAVES, "runner_type": "Runner"}, size=25, batch=1)
    runner.train()
    check_paper_corners(runner.rates)


def test_groups_go_by_the_whole_path_and_leave_frozen_parameters_out(toy_runner):
    runner = toy_runner({"optim_wrapper.paramwise_cfg.decay_vectors": False})
    groups = runner.build_optim_wrapper(runner.optim_wrapper).optimizer.param_groups
    names = {id(parameter): name for name, parameter in runner.model.named_parameters()}
    assert {names[id(p)]: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]} == {
        "bbox_head.weight": (1e-4, 1e-4),
        "bbox_head.bias": (1e-4, 0),
        "backbone.weight": (1e-5, 1e-4),
        "backbone.bias": (1e-5, 0),
        "language_model.backbone.weight": (5e-5, 1e-4),
        "language_model.backbone.bias": (5e-5, 0),
    }


def test_mmengines_keys_come_on_top_of_the_modules_rates(toy_runner):
    keys = {"backbone.weight": dict(decay_mult=0.0), "model.backbone.bias": dict(lr_mult=1.0)}
    keys["bbox_head"] = dict(lr_mult=3.0)
    runner = toy_runner({"optim_wrapper.paramwise_cfg": dict(custom_keys=keys, bias_decay_mult=0.5)})
    groups = runner.build_optim_wrapper(runner.optim_wrapper).optimizer.param_groups
    names = {id(parameter): name for name, parameter in runner.model.named_parameters()}
    assert {names[id(p)]: (g["name"], g["lr"], g["weight_decay"]) for g in groups for p in g["params"]} == {
        "bbox_head.weight": ("bbox_head", 3 * 1e-4, 1e-4),
        "bbox_head.bias": ("bbox_head", 3 * 1e-4, 1e-4),
        "backbone.weight": ("backbone", 1e-5, 0),
        "backbone.bias": ("backbone", 1e-5, 5e-5),
        "language_model.backbone.weight": ("language_model", 5e-5, 0),
        "language_model.backbone.bias": ("language_model", 1e-4, 1e-4),
    }


RATES = dict(custom_keys=dict(backbone=dict(lr_mult=0.1), language_model=dict(lr_mult=0.5)))
STOCK = dict(_delete_=True, type="OptimWrapper", optimizer=dict(type="AdamW", lr=1e-4), paramwise_cfg=RATES)


@pytest.mark.parametrize(
    "options",
    [
        {"optim_wrapper.paramwise_cfg.custom_keys": dict(bias=dict(decay_mult=0.0))},
        {"optim_wrapper.paramwise_cfg": dict(RATES, _delete_=True)},
        {"optim_wrapper": STOCK},
    ],
    ids=["added", "in place of lr", "mmengine's constructor"],
)
def test_custom_keys_keep_the_text_encoders_schedule(toy_runner, options):
    runner = toy_runner({**options, "train_cfg.max_epochs": 1}, size=100, batch=1)
    runner.train()
    assert [runner.rates[step]["language_model"] for step in (0, 1, 67)] == pytest.approx([0, 5e-5, 5e-5 / 3])
    assert 1e-5 in [pytest.approx(group["lr"]) for group in runner.optim_wrapper.optimizer.param_groups]


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("optim_wrapper.paramwise_cfg.lr.backbon", 1.0, "no module 'backbon'"),
        ("optim_wrapper.paramwise_cfg.norm_decay", 0, "not `norm_decay`"),
        ("param_scheduler.default.warmup", 500, "fractions of the run"),
        ("param_scheduler.groups.text.warmup", 0.1, "'text' is not a key"),
    ],
)
def test_a_mistyped_setting_is_refused(toy_runner, option, value, message):
    with pytest.raises(GroundingError, match=message):
        toy_runner({option: value}).train()


@pytest.mark.parametrize(
    "length", [dict(max_epochs=2), dict(_delete_=True, type="IterBasedTrainLoop", max_iters=100)], ids=str
)
def test_the_short_schedule_stretches_to_any_length(toy_runner, length):
    runner = toy_runner({"train_cfg": length}, schedule="short", size=100 * 2 // length.get("max_epochs", 1))
    runner.train()
    factors = [runner.rates[step]["default"] / 1.5e-3 for step in (0, 3, 40, 70, 99)]
    assert factors == pytest.approx([0, 1, 1, 0.5, 1 / 60])


def test_a_single_drop_epoch_may_be_a_number():
    assert [LRCurve(drop_epochs=3).factor(0, 10, done) for done in (2, 3)] == [1, 0.1]


def test_accumulation_gives_the_weights_of_the_larger_batch(toy_runner):
    options = {"train_cfg.max_epochs": 3, "optim_wrapper.optimizer.lr": 0.1, "custom_hooks": [dict(type="StepEMAHook")]}
    large = toy_runner(options, batch=4).train()
    small = toy_runner({**options, "optim_wrapper.accumulative_counts": 4}, batch=1, folder="small").train()
    torch.testing.assert_close(small.state_dict(), large.state_dict())


@pytest.mark.parametrize(
    ("accumulation", "enable", "rate", "warns"), [(8, True, 1e-4, False), (4, True, 5e-5, True), (4, False, 1e-4, True)]
)
def test_the_total_batch_counts_accumulation(toy_runner, capsys, accumulation, enable, rate, warns):
    options = {"optim_wrapper.accumulative_counts": accumulation, "auto_scale_lr.enable": enable}
    runner = toy_runner({**options, "train_cfg.max_epochs": 1}, folder=f"run{accumulation}{enable}")
    runner.train()
    assert (runner.rates[0]["default"], runner.rates[0]["backbone"]) == pytest.approx((rate, rate / 10))
    assert ("total batch is 8 (1 ranks x 2 samples x 4 accumulated)" in capsys.readouterr().out) == warns


def test_a_resume_at_another_batch_size_keeps_its_place_in_the_schedule(toy_runner):
    options = {"param_scheduler.default.drop_epochs": [2]}
    toy_runner({**options, "train_cfg.max_epochs": 1}, batch=1).train()
    runner = toy_runner({**options, "train_cfg.max_epochs": 3, "resume": True}, batch=4)
    runner.train()
    assert {i: rates["default"] for i, rates in runner.rates.items()} == pytest.approx(
        {2: 1e-4, 3: 1e-4, 4: 1e-5, 5: 1e-5}
    )


def test_ema_averages_optimiser_steps_and_is_what_gets_validated_saved_and_resumed(toy_runner, tmp_path):
    options = {
        "train_cfg.max_epochs": 2,
        "optim_wrapper.optimizer.lr": 0.1,
        "optim_wrapper.accumulative_counts": 2,
        "custom_hooks": [dict(type="ToyRecorder"), dict(type="StepEMAHook", decay=0.5, ramp=False)],
    }
    runner = toy_runner(options)
    runner.train()
    raw = runner.biases
    expected = raw[0] / 16 + raw[1] / 16 + raw[3] / 8 + raw[5] / 4 + raw[7] / 2  # iteration 0 took no step
    saved = torch.load(tmp_path / "run/epoch_2.pth")
    assert runner.message_hub.get_scalar("val/toy/bias").current() == pytest.approx(expected)
    assert saved["state_dict"]["bbox_head.bias"].item() == pytest.approx(expected)
    assert saved["ema"]["raw"]["bbox_head.bias"].item() == raw[7]
    assert not any(key.startswith("stem.") for key in saved["ema"]["raw"])

    resumed = toy_runner({**options, "resume": True, "load_from": str(tmp_path / "run/epoch_1.pth")}, folder="resumed")
    assert resumed.train().bbox_head.bias.item() == pytest.approx(expected)
    tested = toy_runner({**options, "load_from": str(tmp_path / "run/epoch_2.pth")}, folder="tested")
    assert tested.test()["toy/bias"] == pytest.approx(expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU keeps mmengine's AmpOptimWrapper")
@pytest.mark.parametrize(("flag", "dtype"), [("avx512_bf16", torch.bfloat16), ("avx2", torch.float32)])
def test_amp_on_a_cpu_trains_in_bfloat16_only_with_its_instructions(toy_runner, monkeypatch, flag, dtype):
    monkeypatch.setattr("mmground.utils.hardware.cpu_flags", lambda: {flag})
    amp = {"optim_wrapper.type": "AmpOptimWrapper", "optim_wrapper.loss_scale": "dynamic"}
    runner = toy_runner(
        {**amp, "train_cfg.max_epochs": 1, "val_cfg": None, "val_dataloader": None, "val_evaluator": None}
    )
    model = runner.train()
    assert (model.dtype, model.bbox_head.bias.dtype) == (dtype, torch.float32)
    assert runner.biases[0] != runner.biases[3]


def test_activation_checkpointing_trains_a_layer_behind_a_frozen_one(toy_runner):
    plain = toy_runner({"train_cfg.max_epochs": 1}).train()
    runner = toy_runner({"train_cfg.max_epochs": 1, "activation_checkpointing": ["backbone"]}, folder="recomputed")
    torch.testing.assert_close(runner.train().state_dict(), plain.state_dict(), rtol=0, atol=0)
