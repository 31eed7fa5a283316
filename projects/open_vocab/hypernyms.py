"""Hypernyms such as "person" and "vehicle", which the frozen detector scores far below "man" and "bus"."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mmground.errors import GroundingError
from open_vocab.class_heads import nearest_words

# Fine-tuned models are fitted on top of a table, so a released one never changes.
TABLES = {"owlvit-b32-1": Path(__file__).with_name("general_words_1.safetensors")}


class Hypernyms(nn.Module):
    """Gives a hypernym the best logit of its kinds (hyponyms). tools/make_general_words.py writes the table.

    It has G hypernyms in A spellings, each with up to K kinds among V vectors. The first kind is the hypernym itself.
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

    def table_vectors(self, vectors: Tensor) -> Tensor:
        """The (M, D) phrase vectors, with that of each hypernym replaced by the table's."""
        words, is_hypernym = self._index_of(vectors)
        return torch.where(is_hypernym, self.vectors[self.kinds[words, 0]], vectors)

    def keep_only(self, vectors: Tensor) -> None:
        """Zero the table's vectors that none of these (M, D) phrase vectors needs."""
        words, is_hypernym = self._index_of(vectors)
        is_needed = torch.isin(torch.arange(len(self.vectors)).to(words), self.kinds[words[is_hypernym[:, 0]]])
        self.vectors = torch.where(is_needed[:, None], self.vectors, 0)

    def forward(self, logits: Tensor, keys: Tensor, images: Tensor, vectors: Tensor) -> Tensor:
        """The (M, S) `logits` of (M, D) `vectors`, with each hypernym's recomputed from its image's (S, D) `keys`."""
        words, is_hypernym = self._index_of(vectors)
        best = ((keys @ self.vectors.T).transpose(1, 2)[:, self.kinds] + self.offsets[..., None]).amax(2)
        return torch.where(is_hypernym, best[images, words], logits)
