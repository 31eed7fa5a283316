"""`loss` and `predict` of mmdet's Grounding DINO and GLIP, for samples with a list of phrases, as ours are.

Left alone, GLIP trains on the text split at its full stops. Both drop the phrases past their token limit, ignore
`class_prompts`, and end a text with a full stop in a test but not in training. Any other sample runs as in mmdet.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from mmdet.models import GLIP
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmground.decoding import Prompt, Reading, split_prompts
from mmground.errors import GroundingError
from mmground.formats.fields import located
from mmground.formats.limits import MAX_PREDICTIONS
from mmground.models.samples import make_sample, restore_boxes, sample_name
from mmground.spans import Phrase, phrase_text

_READING = Reading(class_score="max", ending=".")  # classes share captions


def _lists_phrases(samples: Sequence[DetDataSample]) -> bool:
    return all(isinstance(sample.get("tokens_positive"), (list, tuple)) for sample in samples)


@lru_cache(maxsize=1)  # `split_prompts` caches by this function
def _counter(tokenizer: Any) -> Callable[[str], int]:
    return lambda text: len(tokenizer(text, verbose=False).input_ids)


def _prompts(model: Any, sample: DetDataSample) -> Sequence[Prompt]:
    count, limit = _counter(model.language_model.tokenizer), model.language_model.max_tokens
    with located(sample_name(sample)):
        prompts = split_prompts(sample, _READING, count, limit)
        if (longest := max(count(prompt.text) for prompt in prompts)) > limit:
            raise GroundingError(f"the text has {longest} tokens, and {type(model).__name__} reads {limit}")
        if model.training and len(prompts) > 1:
            raise GroundingError(f"the classes need more than {limit} tokens; put SampleClasses into the pipeline")
    return prompts


def _asked_phrases(model: Any, prompt: Prompt) -> list[Phrase] | int:
    """Grounding DINO takes -1 for a referring expression, as in mmdet's RefCOCO configs, and scores its best token."""
    phrases = list(prompt.phrases.values()) or [[(0, len(prompt.text))]]
    is_whole = len(phrases) == 1 and phrase_text(prompt.text, phrases[0]).strip(" .") == prompt.text.strip(" .")
    return -1 if is_whole and not prompt.is_class and not isinstance(model, GLIP) else phrases


def loss(original: Any, model: Any, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Any]:
    """The model's losses, with each box matched to the tokens of its phrase. `original` is mmdet's method."""
    if not _lists_phrases(batch_data_samples):
        return original(model, batch_inputs, batch_data_samples)
    samples = [sample.clone() for sample in batch_data_samples]
    for sample in samples:
        prompt = _prompts(model, sample)[0]
        sample.set_metainfo({"text": prompt.text, "tokens_positive": prompt.phrases})
    if not isinstance(model, GLIP):
        return original(model, batch_inputs, samples)
    for sample in samples:
        phrases = [sample.tokens_positive[label] for label in sample.gt_instances.labels.tolist()]
        _, shares = model.get_positive_map(model.language_model.tokenizer([sample.text]), phrases)
        sample.gt_instances.positive_maps = shares.to(batch_inputs.device).bool().float()
    texts = model.language_model([sample.text for sample in samples])
    return model.bbox_head.loss(model.extract_feat(batch_inputs), texts, samples)


def predict(
    original: Any, model: Any, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
) -> list[DetDataSample]:
    """The samples with `pred_instances`, best first. Each runs alone, and a long class list in several captions."""
    if not _lists_phrases(batch_data_samples):
        return original(model, batch_inputs, batch_data_samples, rescale)
    for pixels, sample in zip(batch_inputs, batch_data_samples, strict=True):
        height, width = shape = sample.get("pad_shape", pixels.shape[1:])
        parts = []
        for prompt in _prompts(model, sample):
            asked = {"text": prompt.text, "tokens_positive": _asked_phrases(model, prompt)}
            part = make_sample({"img_shape": sample.img_shape, "batch_input_shape": shape, **asked})
            found = original(model, pixels[None, :, :height, :width], [part], False)[0].pred_instances
            found.labels = found.labels.new_tensor(list(prompt.phrases) or [0])[found.labels]
            parts.append(found)
        found = InstanceData.cat([part for part in parts if len(part)] or parts)
        found = found[found.scores.argsort(descending=True, stable=True)[:MAX_PREDICTIONS]]
        found.bboxes = restore_boxes(found.bboxes, sample) if rescale else found.bboxes
        sample.pred_instances = found
    return batch_data_samples
