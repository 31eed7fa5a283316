"""Words such as "person" and "vehicle", which the frozen detector knows far less well than "man" and "bus"."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mmground.errors import GroundingError
from open_vocab.class_heads import nearest_words

# Fine-tuned models are fitted on top of a table, so a released one never changes.
TABLES = {"owlvit-b32-1": Path(__file__).with_name("general_words_1.safetensors")}


class GeneralWords(nn.Module):
    """A general word's logit is the best of its kinds'. tools/make_general_words.py writes the table.

    There are G words with A spellings, each with up to K kinds among V vectors. The first kind is the word itself.
    """

    spellings: Tensor  # (2, A, D) as a class, and as a sentence's phrase
    words: Tensor  # (A,)
    vectors: Tensor  # (V, D)
    kinds: Tensor  # (G, K)
    offsets: Tensor  # (G, K) added to the kinds' logits

    def __init__(self, table: str) -> None:
        super().__init__()
        if table not in TABLES:
            raise GroundingError(f"`general_words` is None or one of {', '.join(TABLES)}, not {table!r}")
        for name, values in load_file(TABLES[table]).items():
            self.register_buffer(name, values.float() if values.is_floating_point() else values, persistent=False)

    def _index_of(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        index = nearest_words(vectors, self.spellings)
        return self.words[index.clamp(min=0)], (index >= 0)[:, None]

    def own_vectors(self, vectors: Tensor) -> Tensor:
        """(M, D) vectors, with the table's own in the place of each general word's."""
        words, is_general = self._index_of(vectors)
        return torch.where(is_general, self.vectors[self.kinds[words, 0]], vectors)

    def forward(self, logits: Tensor, keys: Tensor, images: Tensor, vectors: Tensor) -> Tensor:
        """The (M, S) `logits` of (M, D) `vectors` at the (N, S, D) `keys` of their `images`, put right."""
        words, is_general = self._index_of(vectors)
        best = ((keys @ self.vectors.T).transpose(1, 2)[:, self.kinds] + self.offsets[..., None]).amax(2)
        return torch.where(is_general, best[images, words], logits)
