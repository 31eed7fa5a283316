"""What an inferencer or a test loop remembers, within a number of bytes."""

from collections.abc import Callable, Sequence
from typing import Any

from cachetools import LRUCache
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmground.models import Stages, Tokens
from mmground.models.features import as_tuple, distinct

_ENTRY_BYTES = 2048  # an entry's key and Python objects


def memo(capacity: int, tensors: Callable[[Any], Sequence[Tensor]] = tuple) -> LRUCache[Any, Any]:
    """Keeps the values used last, up to `capacity` bytes of their `tensors`. The newest stays, whatever its size."""
    capacity = max(capacity, 1)
    return LRUCache(capacity, lambda value: min(sum(part.nbytes for part in tensors(value)) + _ENTRY_BYTES, capacity))


class CachedTexts:
    """`Stages` that encode a text only when it is not in `cache`."""

    def __init__(self, stages: Stages, capacity: int) -> None:
        self.stages, self.extract_feat, self.ground = stages, stages.extract_feat, stages.ground
        self.cache = memo(capacity)

    def extract_each(self, batches: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """`extract_feat` for batches of different sizes, which the stages of `--fast` run side by side."""
        together = getattr(self.stages, "extract_each", None)
        return together(batches) if together else list(map(self.extract_feat, batches))

    def encode_tokens(self, tokens: Tokens) -> tuple[Tensor, ...]:
        lengths = tokens.is_token.sum(1).tolist()
        texts = zip(tokens.ids.numpy(), lengths, tokens.is_class.tolist(), strict=True)
        keys = [(ids[:length].tobytes(), is_class) for ids, length, is_class in texts]
        known = {key: self.cache[key] for key in keys if key in self.cache}
        if rows := [row for row in distinct(keys)[0] if keys[row] not in known]:
            encoded = as_tuple(self.stages.encode_tokens(tokens[rows].trimmed()))
            for place, row in enumerate(rows):  # a view would keep the whole batch
                known[keys[row]] = self.cache[keys[row]] = [part[place, : lengths[row]].clone() for part in encoded]
        return tuple(pad_sequence(list(parts), batch_first=True) for parts in zip(*map(known.get, keys), strict=True))
