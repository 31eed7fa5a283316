"""From texts to token ids that remember their characters."""

import string
from collections.abc import Sequence

import numpy as np
import torch
from mmengine.logging import print_log
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mmground.decoding.typography import read_plain_typography
from mmground.errors import GroundingError
from mmground.models import hub
from mmground.models.features import Tokens


class TextTokenizer:
    """A fast tokenizer with a limit on the length, special tokens included. It reads typography as plain text.

    A text past the limit is an error, unless `truncate` is set: then it is cut, and counted in `num_truncated`.
    """

    def __init__(self, backend: Tokenizer, pad_id: int, max_tokens: int, truncate: bool = False) -> None:
        self.backend = backend
        self.pad_id = pad_id
        self.max_tokens = max_tokens
        self.truncate = truncate
        self.num_truncated = 0
        self.reader: Tokenizer | None = None  # that of the model which reads these tokens, where it has its own
        read_plain_typography(backend)
        backend.no_padding()
        backend.no_truncation()
        if truncate:
            backend.enable_truncation(max_tokens)

    def count(self, text: str) -> int:
        """How many tokens the text takes, special tokens included."""
        return len(self.backend.encode(text))

    def __call__(self, texts: Sequence[str], names: Sequence[str] | None = None) -> Tokens:
        """Tokenise and pad to the longest text. `names` say whose texts they are in an error."""
        self.backend.encode_special_tokens = True  # a typed "[SEP]" is text; copies of the backend forget this
        encodings = [self.backend.encode(text) for text in texts]
        shape = (len(texts), max(len(encoding) for encoding in encodings))
        ids = np.full(shape, self.pad_id, dtype=np.int64)
        is_token = np.zeros(shape, dtype=bool)
        offsets = np.zeros((*shape, 2), dtype=np.int64)
        for row, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
            name = names[row] if names else f"the text {text[:60]!r}"
            length = len(encoding)
            if length > self.max_tokens:
                raise GroundingError(f"{name}: the caption has {length} tokens, past the limit of {self.max_tokens}")
            if encoding.overflowing:
                self.num_truncated += 1
                if self.num_truncated == 1:
                    print_log(f"{name}: cut to {self.max_tokens} tokens; further cuts are counted", "current", level=30)
            ids[row, :length] = encoding.ids
            is_token[row, :length] = True
            pieces = [(text[start:end].lstrip(), end) for start, end in encoding.offsets]  # "▁dog" covers a space too
            words = [(end - len(piece), end) if piece else (0, 0) for piece, end in pieces]
            if not any(end for _, end in words):
                raise GroundingError(f"{name}: the caption is blank")
            offsets[row, :length] = words
        is_word = offsets[..., 1] > 0
        return Tokens(*map(torch.from_numpy, (ids, is_token, is_word, offsets)))


def hub_backend(name: str, revision: str | None = None, is_siglip: bool = False) -> tuple[Tokenizer, int, int]:
    """A named tokenizer, with its padding id and its own limit on the length."""
    folder = hub.folder(name, revision, hub.TOKENIZER)
    if is_siglip and not (folder / "tokenizer.json").is_file():
        raise GroundingError(f"{name}: character offsets need the tokenizer.json that SigLIP has on the hub")
    kind = PreTrainedTokenizerFast if is_siglip else AutoTokenizer  # SigLIP's own class gives no offsets
    tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.is_fast:
        raise GroundingError(f"{name}: character offsets need a fast tokenizer, and this model has none")
    backend = tokenizer.backend_tokenizer
    if is_siglip:  # SigLIP 2 was trained on lower case, but its tokenizer.json keeps capitals
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return backend, tokenizer.pad_token_id or 0, tokenizer.model_max_length


def vocabulary_backend(words: Sequence[str]) -> Tokenizer:
    """An uncased WordPiece tokenizer that knows `words` and spells out the rest. Its padding id is 0."""
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.punctuation, *letters, *(f"##{c}" for c in letters), *words]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return backend
