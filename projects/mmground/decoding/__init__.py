"""From a sample to the prompts that a network reads, and from its outputs back to predictions. It needs no torch.

A model and its export both go through here, so they predict alike.
"""

from mmground.decoding.predictions import decode
from mmground.decoding.prompts import Prompt, Reading, split_prompts

__all__ = ["Prompt", "Reading", "decode", "split_prompts"]
