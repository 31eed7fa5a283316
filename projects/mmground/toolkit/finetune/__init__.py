"""Fine-tuning a model on a user's data, by training it or by fitting class heads."""

from mmground.toolkit.finetune.report import Outcome
from mmground.toolkit.finetune.run import finetune

__all__ = ["Outcome", "finetune"]
