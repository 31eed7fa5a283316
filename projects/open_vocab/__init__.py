"""The open models: a frozen detector's candidates, chosen among by the papers' parts. Importing this registers them."""

import dq_detr  # noqa: F401
import resc  # noqa: F401

# isort: split
from open_vocab.candidates import ProposalEncoder, ProposalNeck
from open_vocab.descriptors import DescribedProposer
from open_vocab.detector import OpenDQDETR
from open_vocab.head import ProposalHead
from open_vocab.owl import OwlPhraseEncoder, OwlProposer
from open_vocab.phrase_finder import PhraseFinder
from open_vocab.queries import ProposalQueries, TextAttention
from open_vocab.referring.choices import CandidateFinder
from open_vocab.referring.detector import OpenReSC
from open_vocab.referring.head import CandidateRounds
from open_vocab.referring.parser import ExpressionParser
from open_vocab.referring.reranker import SecondLook
from open_vocab.text_encoder import RetokenisedTextEncoder
from open_vocab.zero_shot import ZeroShotPeer

__all__ = [
    "CandidateFinder",
    "CandidateRounds",
    "DescribedProposer",
    "ExpressionParser",
    "OpenDQDETR",
    "OpenReSC",
    "OwlPhraseEncoder",
    "OwlProposer",
    "PhraseFinder",
    "ProposalEncoder",
    "ProposalHead",
    "ProposalNeck",
    "ProposalQueries",
    "RetokenisedTextEncoder",
    "SecondLook",
    "TextAttention",
    "ZeroShotPeer",
]
