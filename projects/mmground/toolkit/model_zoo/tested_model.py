"""A benchmark's config names data and scores, and no model. The model comes from the test's checkpoint."""

import copy
from typing import Any

from mmengine.config import Config

from mmground.errors import GroundingError
from mmground.toolkit.inference.preprocessing import image_transforms, step_name
from mmground.toolkit.model_zoo.configs import import_parts, model_settings, read_config
from mmground.toolkit.model_zoo.folders import folder_of
from mmground.utils.catalog import NO_WEIGHTS, resolve_model, weights_path


def with_tested_model(cfg: Any) -> Any:
    """A config that has `tested`, joined with that model's settings and its test pipeline. Any other, as it is.

    `tested.model` is whatever `--model` takes; without it, the checkpoint is a bundled model or a model folder.
    `tested.trust` is `--trust`. Settings under `model` change the model's own.
    """
    if "tested" not in cfg:
        return cfg
    settings = copy.deepcopy(cfg.to_dict() if isinstance(cfg, Config) else dict(cfg))
    tested, weights = settings.pop("tested"), settings.get("load_from") or NO_WEIGHTS
    name = tested.get("model") or (weights != NO_WEIGHTS and folder_of(weights_path(weights)))
    if not name:
        raise GroundingError(
            f"{weights}: a benchmark needs a model; give a bundled model or a model folder as the checkpoint, "
            "or name a config or a peer with --cfg-options tested.model=NAME"
        )
    own = read_config(resolve_model(name)[0], bool(tested.get("trust")))
    import_parts(own, name)
    steps = [step for step in image_transforms(own) if not step_name(step).startswith("Pack")]
    pipeline = [dict(type="LoadGroundingImage"), *steps, dict(type="LoadAnnotations"), dict(type="PackGroundingInputs")]
    model = {key: value for key, value in model_settings(own.to_dict()).items() if key != "test_dataloader"}
    dataset = settings["test_dataloader"]["dataset"]
    for part in dataset.get("datasets", [dataset]):
        part["pipeline"] = pipeline
        if part.get("class_prompts") is True and own.get("class_prompts"):
            part["class_prompts"] = dict(own.class_prompts)
    joined = type(own)(model, filename=own.filename)  # under its own name, so that its weights are checked against it
    joined.merge_from_dict(settings)
    return joined
