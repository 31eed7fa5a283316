"""From a sample to the texts that a network reads, and from its outputs back to predictions. It needs no torch.

A model and its export both go through here, so they answer alike.
"""

from mmground.decoding.predictions import Answer, decode
from mmground.decoding.prompts import Prompt, Reading, split_prompts

__all__ = ["Answer", "Prompt", "Reading", "decode", "split_prompts"]
