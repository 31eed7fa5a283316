"""Phrase extraction: from a text query to a distribution over tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PhrasePredictor(nn.Module):
    """The softmax of Eq. 2, over a text's tokens and a learned no-phrase token."""

    def __init__(self, embed_dims: int, phrase_dims: int, temperature: float) -> None:
        super().__init__()
        self.query_proj = nn.Linear(embed_dims, phrase_dims)
        self.token_proj = nn.Linear(embed_dims, phrase_dims)
        self.no_phrase = nn.Parameter(torch.randn(phrase_dims) * phrase_dims**-0.5)
        self.temperature = temperature

    def keys(self, text: Tensor) -> Tensor:
        """(B, T + 1, D) unit vectors; the last is the no-phrase token."""
        no_phrase = self.no_phrase.expand(text.shape[0], 1, -1)
        return F.normalize(torch.cat([self.token_proj(text).float(), no_phrase.float()], 1), dim=-1)

    def forward(self, queries: Tensor, keys: Tensor, is_token: Tensor, prior: Tensor | None = None) -> Tensor:
        """(B, Q, T + 1) log-probabilities. Padding gets none of the mass."""
        unit = F.normalize(self.query_proj(queries).float(), dim=-1)
        with torch.autocast(queries.device.type, enabled=False):  # dividing by τ would magnify the rounding
            logits = unit @ keys.transpose(1, 2) / self.temperature
        tokens = logits[..., :-1] if prior is None else logits[..., :-1] + prior
        return torch.cat([tokens.masked_fill(~is_token[:, None], -1e4), logits[..., -1:]], -1).log_softmax(-1)
