"""Training a model on one's own data, into a model folder."""

from mmground.toolkit.finetune.outcome import Outcome
from mmground.toolkit.finetune.run import finetune

__all__ = ["Outcome", "finetune"]
