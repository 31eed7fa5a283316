"""A sentence encoder that reads the frozen detector's tokens."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor

from mmground.models import HFTextEncoder, TextTokenizer
from mmground.models.tokenization import hub_backend


@MODELS.register_module()
class RetokenisedTextEncoder(HFTextEncoder):
    """An encoder that reads another model's tokens, each as the mean of its own pieces of that token's letters.

    One tokenizer then serves two text models, and an export needs no second one.

    Args:
        tokenizer: The `name` and `revision` of the model whose tokens are read.
        kwargs: As in `HFTextEncoder`.
    """

    pieces: Tensor

    def __init__(self, tokenizer: dict[str, str], max_pieces: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        own, (backend, pad_id, _) = self.tokenizer, hub_backend(**tokenizer)
        letters = backend.decode_batch([[number] for number in range(backend.get_vocab_size())])
        rows = [encoding.ids[:max_pieces] for encoding in own.backend.encode_batch(letters, add_special_tokens=False)]
        for theirs, ours in zip(backend.encode("").ids, own.backend.encode("").ids, strict=True):
            rows[theirs] = [ours]  # the tokens that start and end a text
        table = [row + [-1] * (max_pieces - len(row)) for row in rows]
        self.register_buffer("pieces", torch.tensor(table), persistent=False)
        self.tokenizer = TextTokenizer(backend, pad_id, own.max_tokens, own.truncate)
        self.tokenizer.reader = own.backend

    def forward(self, ids: Tensor, is_token: Tensor) -> Tensor:
        pieces = self.pieces[ids]
        is_piece = (pieces >= 0)[..., None].float()
        vectors = (self.model.get_input_embeddings()(pieces.clamp(min=0)) * is_piece).sum(2)
        return self.pooled(inputs_embeds=vectors / is_piece.sum(2).clamp(min=1), attention_mask=is_token.long())
