"""What goes beyond the paper. A config names these parts; the paper's files never import them."""

from dq_detr import decoder
from dq_detr.extensions.box_context import BoxSampler, GaussianAttention
from dq_detr.extensions.multi_scale import MultiScaleEncoder
from dq_detr.extensions.neck import ContextNeck
from dq_detr.extensions.phrase_finder import PhraseFinder
from dq_detr.extensions.proposal_head import ProposalHead
from dq_detr.extensions.proposal_queries import ProposalQueries, TextAttention
from dq_detr.extensions.proposals import ProposalEncoder, ProposalNeck
from dq_detr.extensions.text_queries import TextQueries

__all__ = [
    "BoxSampler",
    "ContextNeck",
    "GaussianAttention",
    "MultiScaleEncoder",
    "PhraseFinder",
    "ProposalEncoder",
    "ProposalHead",
    "ProposalNeck",
    "ProposalQueries",
    "TextAttention",
    "TextQueries",
]
vars(decoder)["GaussianAttention"] = GaussianAttention  # its released import path
