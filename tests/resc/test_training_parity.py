"""Three optimiser steps of ReSC-Base, against those of the authors' code."""

import json
import runpy

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from transformers import AutoModel

from resc.convert import convert_state


def norms_by_group(tensors, groups):
    """The L2 norm of each group. A tensor belongs to the longest prefix that fits its name."""
    squares = dict.fromkeys(groups, 0.0)
    for name, tensor in tensors.items():
        squares[group_of(name, groups)] += tensor.double().square().sum().item()
    return {group: total**0.5 for group, total in squares.items()}


def group_of(name, groups):
    return max((group for group in groups if name.startswith(group)), key=len)


def test_losses_gradients_and_updates_are_the_authors(real_data, make_sample):
    wanted = json.loads((real_data / "training/resc_training/expected.json").read_text())
    recipe = runpy.run_path(str(real_data / "resc_parity/recipe.py"))
    keys = json.loads((real_data / "resc_parity/base.json").read_text())["keys"]
    state = {key: torch.as_tensor(recipe["weight"](key, shape, wanted["seed"])) for key, shape in keys.items()}
    bert = AutoModel.from_pretrained("google-bert/bert-base-uncased").state_dict()
    conversion = convert_state(state | {f"textmodel.{key}": value for key, value in bert.items()}, "refcoco")
    model = MODELS.build(conversion.config.model)
    model.load_state_dict(conversion.state)
    model.train().language_model.model.eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    groups, run = wanted["learning_rates"], wanted["float32"]
    wrapper = build_optim_wrapper(model, conversion.config.optim_wrapper)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    start = {name: weight.detach().clone() for name, weight in trained.items()}
    rates = {id(weight): group["lr"] for group in wrapper.optimizer.param_groups for weight in group["params"]}
    assert len(trained) == wanted["trained_tensors"]
    assert all(rates[id(weight)] == groups[group_of(name, groups)] for name, weight in trained.items())

    pixels = torch.from_numpy(recipe["images"](2, wanted["side"], wanted["seed"]))
    samples = [
        make_sample(text, [box], side=256) for text, box in zip(wanted["texts"], wanted["boxes_xyxy"], strict=True)
    ]
    for step, tolerance in zip(run["steps"], (1e-4, 2e-2, 0.2), strict=True):  # RMSprop magnifies rounding
        total, losses = model.parse_losses(model.loss(pixels, samples))
        assert {name: losses[name].item() for name in step["losses"]} == pytest.approx(step["losses"], rel=tolerance)
        total.backward()
        if step is run["steps"][0]:
            gradients = {name: weight.grad for name, weight in trained.items()}
            assert norms_by_group(gradients, groups) == pytest.approx(step["gradient_norms"], rel=5e-3)
        wrapper.step()
        wrapper.zero_grad()
    changes = {name: weight.detach() - start[name] for name, weight in trained.items()}
    assert norms_by_group(changes, groups) == pytest.approx(run["weight_change_norms"], rel=5e-2)

    scheduler = PARAM_SCHEDULERS.build(dict(conversion.config.param_scheduler, optimizer=wrapper))
    group = wrapper.optimizer.param_groups[0]
    for factor in wanted["rate_factor_by_epoch"]:
        assert group["lr"] == pytest.approx(factor * group["initial_lr"])
        scheduler.step()
