"""Training a model on one's own data, into a model folder."""

from mmground.apis.finetuning.outcome import Outcome
from mmground.apis.finetuning.run import finetune

__all__ = ["Outcome", "finetune"]
