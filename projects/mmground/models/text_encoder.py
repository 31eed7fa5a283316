"""The text encoder of both models."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models.pretrained import HFEncoder
from mmground.models.tokenization import TextTokenizer, hub_backend, vocabulary_backend


@MODELS.register_module()
class HFTextEncoder(HFEncoder):
    """BERT, RoBERTa, T5's encoder, the text tower of CLIP or SigLIP, or another encoder with a fast tokenizer.

    SigLIP and SigLIP 2 read a text as they were trained to: in lower case, padded to their full length, with no mask.

    Args:
        name, config, pretrained, frozen, with_cp, revision, lora: As in `HFEncoder`.
        vocabulary: Words for a tokenizer of the config's own, in place of the named model's.
        last_layers: How many of the last layers are pooled into the output.
        pool: "mean" or "sum" of those layers.
        max_tokens: The longest text, special tokens included. The default is the encoder's limit.
        truncate: Cut longer texts, and count them, instead of refusing them.
        keep_dropout: Leave dropout on in training although the encoder is frozen.
    """

    tower = "text_model"
    tower_classes: ClassVar = {
        "clip": "CLIPTextModel",
        "siglip": "SiglipTextModel",
        "siglip2": "Siglip2TextModel",
        "t5": "T5EncoderModel",
    }

    def __init__(
        self,
        name: str | None = None,
        config: dict[str, Any] | None = None,
        pretrained: bool = True,
        frozen: bool = False,
        with_cp: bool = False,
        vocabulary: Sequence[str] | None = None,
        last_layers: int = 1,
        pool: str = "mean",
        max_tokens: int | None = None,
        truncate: bool = False,
        keep_dropout: bool = False,
        revision: str | None = None,
        lora: dict[str, Any] | None = None,
    ) -> None:
        if pool not in ("mean", "sum"):
            raise GroundingError(f"HFTextEncoder: pool is 'mean' or 'sum', not {pool!r}")
        if vocabulary is None and name is None:
            raise GroundingError("HFTextEncoder needs a `name` or a `vocabulary` for its tokenizer")
        if vocabulary is not None:
            backend, pad_id, limit = vocabulary_backend(vocabulary), 0, sys.maxsize
            config = {**(config or {}), "vocab_size": backend.get_vocab_size(), "pad_token_id": pad_id}
        self.keep_dropout = keep_dropout
        super().__init__(name, config, pretrained, frozen, with_cp, revision, lora)
        self.is_siglip = type(self.model).__name__.startswith("Siglip")
        if vocabulary is None:
            backend, pad_id, limit = hub_backend(str(name), self.revision, self.is_siglip)
        limit = min(limit, getattr(self.model.config, "max_position_embeddings", limit))
        self.tokenizer = TextTokenizer(backend, pad_id, min(max_tokens or limit, limit), truncate)
        self.last_layers = last_layers
        self.pool = pool
        self.out_channels: int = self.model.config.hidden_size

    def train(self, mode: bool = True) -> "HFTextEncoder":
        super().train(mode)
        if self.keep_dropout:
            self.model.train(mode)
        return self

    def forward(self, ids: Tensor, is_token: Tensor) -> Tensor:
        """Return (B, T, C) features of the (B, T) `ids` that `tokenizer` gives. `is_token` is False on padding."""
        if not self.is_siglip:
            return self.pooled(input_ids=ids, attention_mask=is_token.long())
        length, pad_id = self.model.config.max_position_embeddings, self.tokenizer.pad_id
        padded = F.pad(ids.masked_fill(~is_token, pad_id), (0, length), value=pad_id)[:, :length]
        return self.pooled(input_ids=padded)[:, : ids.shape[1]]

    def pooled(self, **inputs: Tensor) -> Tensor:
        several = self.last_layers > 1
        output = self.model(**inputs, output_hidden_states=several)
        if not several:
            return output.last_hidden_state
        layers = torch.stack([*output.hidden_states[-self.last_layers : -1], output.last_hidden_state])
        return layers.mean(0) if self.pool == "mean" else layers.sum(0)
