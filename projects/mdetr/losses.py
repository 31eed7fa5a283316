"""MDETR's soft-token loss, contrastive alignment and box losses, for all decoder layers at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmground.models.matching import Matches, box_losses
from mmground.models.targets import Targets


def of_tokens(classes: Tensor, num_tokens: int) -> Tensor:
    """(..., T + 1): the values of the classes that are tokens of the batch, then that of no object."""
    return torch.cat([classes[..., :num_tokens], classes[..., -1:]], -1)


def soft_token_loss(log_probabilities: Tensor, targets: Targets, matches: Matches, no_object_weight: float) -> Tensor:
    """(L,): −log p of each token of a matched query's phrase, and the weighted −log p(no object) of other queries."""
    matched = matches.of(log_probabilities)  # (L, K, T + 1)
    phrases = -(matched[..., :-1] * targets.tokens[matches.text, matches.target]).sum((1, 2))
    return phrases + no_object_weight * (matched[..., -1].sum(1) - log_probabilities[..., -1].sum((1, 2)))


def contrastive_loss(similarity: Tensor, targets: Targets, matches: Matches) -> Tensor:
    """(L,): the mean of the paper's Eq. 1 and 2, from (L, B, Q, T) similarities.

    As in the authors' code, padding and special tokens are among a query's negatives.
    """
    is_positive = torch.zeros_like(similarity)
    layers = torch.arange(len(similarity), device=similarity.device)[:, None]
    is_positive[layers, matches.text, matches.query] = targets.tokens[matches.text, matches.target].float()

    def along(dim: int) -> Tensor:
        count = is_positive.sum(dim)
        losses = similarity.logsumexp(dim) - (similarity * is_positive).sum(dim) / (count + 1e-6)
        return (losses * (count > 0)).sum((1, 2))

    return (along(-1) + along(-2)) / 2


@dataclass
class MDETRCriterion:
    """The losses of MDETR's released training code, with its weights."""

    token_weight: float = 1.0
    bbox_weight: float = 5.0
    iou_weight: float = 2.0
    contrastive_weight: float = 1.0
    no_object_weight: float = 0.1
    temperature: float = 0.07

    def __call__(
        self,
        boxes: Tensor,
        log_probabilities: Tensor,
        vectors: tuple[Tensor, Tensor] | None,
        targets: Targets,
        matches: Matches,
    ) -> dict[str, Tensor]:
        """Compute the losses of a batch.

        Args:
            boxes: (L, B, Q, 4) as fractions cx, cy, w, h.
            log_probabilities: (L, B, Q, T + 1); see `of_tokens`.
            vectors: The unit vectors of the (L, B, Q, D) queries and the (B, T, D) tokens, if the model has them.

        Returns:
            Each loss as an (L,) tensor of sums over the batch.
        """
        distance, giou = box_losses(boxes, targets, matches)
        tokens = soft_token_loss(log_probabilities, targets, matches, self.no_object_weight)
        losses = {
            "loss_token": self.token_weight * tokens,
            "loss_bbox": self.bbox_weight * distance,
            "loss_iou": self.iou_weight * giou,
        }
        if vectors is not None:
            similarity = vectors[0] @ vectors[1].transpose(1, 2) / self.temperature
            losses["loss_contrastive"] = self.contrastive_weight * contrastive_loss(similarity, targets, matches)
        return losses
