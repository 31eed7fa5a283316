"""The open-vocabulary models, built on a frozen detector, and their baselines. Importing this registers them."""

import dq_detr  # noqa: F401
import resc  # noqa: F401

# isort: split
import open_vocab.detector
import open_vocab.head
import open_vocab.owl
import open_vocab.queries
import open_vocab.referring.detector
import open_vocab.referring.head
import open_vocab.referring.reranker
import open_vocab.text_encoder
import open_vocab.zero_shot  # noqa: F401
