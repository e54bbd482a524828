import numpy as np
import pytest
import torch
import transformers

from datamodules import UserError
from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.heads import TiedHead
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import pack
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.transformer import TransformerConfig
from pipeline.tokenizer import TextTokenizer

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
SIZES = {"vocab_size": 40, "max_position_embeddings": 20, "initializer_range": 0.3}
BERT_SIZES = SIZES | {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_hidden_layers": 2}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(**BERT_SIZES),
    "roberta": lambda: transformers.RobertaConfig(**BERT_SIZES, type_vocab_size=1, layer_norm_eps=1e-5),
    "distilbert": lambda: transformers.DistilBertConfig(**SIZES, dim=16, n_heads=2, hidden_dim=24, n_layers=2),
}


def assert_matches_transformers(name, sentences):
    weights = TextWeights.load(name)
    config = TransformerConfig(**weights.sizes)
    encoder = TextEncoder(config, weights.vocabulary_size, 18, weights.layers).eval()
    head = TiedHead(config, encoder.words.weight)
    weights.initialise(encoder, head)
    ids, packing = pack(sentences)
    states = encoder(ids, AttentionMask.full(packing))
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    expected = [theirs(torch.from_numpy(sentence)[None], output_hidden_states=True) for sentence in sentences]
    torch.testing.assert_close(states, torch.cat([e.hidden_states[-1][0] for e in expected]), rtol=0, atol=1e-4)
    torch.testing.assert_close(head(states), torch.cat([e.logits[0] for e in expected]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_matches_transformers(family, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(CONFIGS[family]())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(tmp_path)
    assert_matches_transformers(str(tmp_path), [np.random.default_rng(n).integers(2, 40, n) for n in (3, 11, 7)])


@pytest.mark.slow
def test_published_bert_weights_and_tokens_match_transformers():
    texts = ["A man slices an ONION, naïvely.", "unaffable"]
    sentences = [TextTokenizer.pretrained(SMALL_BERT).sentence(text, 18) for text in texts]
    assert [s.tolist() for s in sentences] == transformers.AutoTokenizer.from_pretrained(SMALL_BERT)(texts)["input_ids"]
    assert_matches_transformers(SMALL_BERT, sentences)


def test_sizes_that_do_not_fit_are_refused_with_the_overrides_that_would(tmp_path):
    transformers.BertModel(CONFIGS["bert"]()).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"add --model.heads 2 --model.text_layers 2$"):
        TextWeights.load(str(tmp_path)).initialise(TextEncoder(TransformerConfig(16, 4, 24), 40, 20, 3))


def test_a_folder_without_weights_is_an_error_and_not_random_weights(tmp_path):
    CONFIGS["bert"]().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="could not load"):
        TextWeights.load(str(tmp_path))


def test_a_counted_vocabulary_spells_new_words_and_keeps_special_tokens_as_text():
    tokenizer = TextTokenizer.counted(["Chop the onion", "the pan [SEP]", "切洋葱"], 100)
    assert tokenizer.decode(tokenizer.sentence("the PANTHEON", 99)) == "the pantheon"
    assert tokenizer.sentence("[SEP] [MASK]", 99).tolist().count(tokenizer.sep_id) == 1
    assert tokenizer.sentence("the " * 50, 5).tolist()[::4] == [tokenizer.cls_id, tokenizer.sep_id]
    assert TextTokenizer.counted(["切洋葱", "the pan [SEP]", "Chop the onion"], 100).definition == tokenizer.definition
