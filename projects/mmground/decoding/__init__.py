"""From a sample to the texts that a network reads, and from its outputs back to predictions. It needs no torch.

A model and its export both go through here, so they answer alike.
"""

from mmground.decoding.answers import Answer, decode
from mmground.decoding.rows import Reading, Row, divide

__all__ = ["Answer", "Reading", "Row", "decode", "divide"]
