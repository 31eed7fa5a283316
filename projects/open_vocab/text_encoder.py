"""A sentence encoder that reads the frozen detector's tokens."""

from typing import Any

import torch
from mmdet.registry import MODELS
from tokenizers import Tokenizer
from torch import Tensor

from mmground.models import HFTextEncoder, TextTokenizer
from mmground.models.tokenization import hub_backend


def piece_table(source: Tokenizer, target: Tokenizer, max_pieces: int, spell_word_end: bool = False) -> Tensor:
    """(vocabulary, max_pieces): the pieces in which `target` spells each token of `source`, then -1."""
    letters = source.decode_batch([[number] for number in range(source.get_vocab_size())])
    letters = letters if spell_word_end else [each.removesuffix("</w>") for each in letters]
    rows = [encoding.ids[:max_pieces] for encoding in target.encode_batch(letters, add_special_tokens=False)]
    return torch.tensor([row + [-1] * (max_pieces - len(row)) for row in rows])


@MODELS.register_module()
class RetokenisedTextEncoder(HFTextEncoder):
    """A text encoder that reads another model's tokens, each as the mean embedding of its own subwords for it.

    One tokenizer then serves two text models, and an export needs no second one.

    Args:
        tokenizer: The `name` and `revision` of the model whose tokens are read.
        spell_word_end: Whether CLIP's mark of a word's end, "</w>", counts among a token's letters.
        kwargs: As in `HFTextEncoder`.
    """

    pieces: Tensor

    def __init__(
        self, tokenizer: dict[str, Any], max_pieces: int = 4, spell_word_end: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        native, (backend, pad_id, _) = self.tokenizer, hub_backend(**tokenizer)
        table = piece_table(backend, native.backend, max_pieces, spell_word_end)
        table[backend.encode("").ids, 0] = torch.tensor(native.backend.encode("").ids)  # the tokens that start and end
        self.register_buffer("pieces", table, persistent=False)
        self.tokenizer = TextTokenizer(backend, pad_id, native.max_tokens, native.truncate)
        self.tokenizer.reader = native.backend

    def forward(self, ids: Tensor, is_token: Tensor) -> Tensor:
        pieces = self.pieces[ids]
        is_piece = (pieces >= 0)[..., None].float()
        vectors = (self.model.get_input_embeddings()(pieces.clamp(min=0)) * is_piece).sum(2)
        return self.pooled(inputs_embeds=vectors / is_piece.sum(2).clamp(min=1), attention_mask=is_token.long())
