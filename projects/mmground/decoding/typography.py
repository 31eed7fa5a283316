"""Making a tokenizer read typographic characters as the plain ones that models were trained on."""

from tokenizers import Regex, Tokenizer, normalizers

from mmground.spans import PLAIN_CHARACTERS


def read_plain_typography(tokenizer: Tokenizer) -> None:
    """Have a tokenizer apply `mmground.spans.plain_text` first. Its offsets stay those of the typed text."""
    steps = [normalizers.Replace(Regex(pattern), plain) for pattern, plain in PLAIN_CHARACTERS.items()]
    later = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), *steps, *later])
