import pytest
from bench import write_corpus

from surefoot.learn.sources.corpus import read_corpus


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def encoder(folder, tmp_path_factory):
    """A RoBERTa of 10,000 parameters that has learned nothing."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    path, words = tmp_path_factory.mktemp("encoder"), tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    words.train_from_iterator([each.thinking for each in read_corpus(folder)], 400, special_tokens=special)
    words.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    words.save(str(path / "tokenizer.json"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.RobertaConfig(vocab_size=400, max_position_embeddings=260, **sizes)
    transformers.RobertaModel(config).save_pretrained(path)
    return path
