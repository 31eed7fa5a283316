"""Small random models of the families that have towers, saved as folders."""

import pytest

WORDS = ["<pad>", "</s>", "<unk>", "▁a", "▁red", "▁dog", "▁and", "▁two", "▁cat", "s"]
WORDS += ["▁green", "▁blue", "▁yellow", "▁square"]
SMALL = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16)
TEXT = dict(SMALL, vocab_size=len(WORDS), max_position_embeddings=12, pad_token_id=0, bos_token_id=2, eos_token_id=1)
TOWERS = dict(text_config=TEXT, vision_config=dict(SMALL, patch_size=8, image_size=32))
FAMILIES = {
    "clip": TOWERS,
    "siglip": TOWERS,  # also the type of SigLIP 2 at a fixed size
    "siglip2": dict(text_config=TEXT, vision_config=dict(SMALL, patch_size=8, num_patches=16)),
    "t5": dict(vocab_size=len(WORDS), d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2, dropout_rate=0.0),
}


@pytest.fixture(scope="session")
def small_encoders(tmp_path_factory):
    """By family, the folder of a small random model with a SentencePiece tokenizer, and that model."""
    import torch
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    backend = Tokenizer(models.Unigram([(word, -1.0) for word in WORDS], unk_id=2))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    found = {}
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        folder, model = tmp_path_factory.mktemp(family), AutoModel.from_config(AutoConfig.for_model(family, **settings))
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
        found[family] = str(folder), model.eval()
    return found
