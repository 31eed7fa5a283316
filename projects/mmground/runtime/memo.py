"""What an inferencer or a test loop remembers, within a number of bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmground.models import Stages, Tokens
from mmground.models.features import distinct

Value = TypeVar("Value")
_ENTRY_BYTES = 2048  # an entry's key and Python objects


class Memo(Generic[Value]):
    """Keeps the values used last, up to `capacity` bytes. The newest stays even when it is larger than that."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size: int) -> None:
        if key in self._entries:
            self.size -= self._entries.pop(key)[1]
        self._entries[key] = (value, size + _ENTRY_BYTES)
        self.size += size + _ENTRY_BYTES
        while self.size > self.capacity and len(self._entries) > 1:
            self.size -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._entries.clear()
        self.size = 0


class RememberedTexts:
    """`Stages` that encode a text only when it is not in `cache`."""

    def __init__(self, stages: Stages, capacity: int) -> None:
        self.stages = stages
        self.cache: Memo[Tensor] = Memo(capacity)

    def __getattr__(self, stage: str) -> Any:
        return getattr(vars(self).get("stages"), stage)

    def encode_tokens(self, tokens: Tokens) -> Tensor:
        lengths = tokens.is_token.sum(1).tolist()
        keys = [ids[:length].tobytes() for ids, length in zip(tokens.ids.numpy(), lengths, strict=True)]
        known = {key: features for key in keys if (features := self.cache.get(key)) is not None}
        if rows := [row for row in distinct(keys)[0] if keys[row] not in known]:
            longest = max(lengths[row] for row in rows)
            encoded = self.stages.encode_tokens(Tokens(*(part[rows, :longest] for part in vars(tokens).values())))
            for row, padded in zip(rows, encoded, strict=True):
                known[keys[row]] = features = padded[: lengths[row]].clone()  # a view would keep the whole batch
                self.cache.put(keys[row], features, features.nbytes)
        return pad_sequence([known[key] for key in keys], batch_first=True)
