import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from nawah_lib.ngram import HostStore, MemoryConfig, attach_memory, canonical_token_ids

TEXT = ["The the THE cat Cat sat on the mat.  ", "كتب الولد الدرس، ثم كتب ﻛﺘﺐ.", "x² x2 ２ 2\n"]


@pytest.fixture(scope="session")
def tokenizer():
    """Ids 0 to 4 are unknown, BOS, EOS, pad and mask."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<unk>", "<s>", "</s>", "<pad>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXT, trainer)
    return tokenizer


@pytest.fixture(scope="session")
def build(tokenizer):
    """Build a tiny model whose memory is random throughout, so that every part has an effect."""

    def build(kind, **options):
        import transformers as hf

        torch.manual_seed(0)
        size = tokenizer.get_vocab_size()
        shared = {"vocab_size": size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}
        shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        shape |= {"initializer_range": 0.3, **shared}
        model = {
            "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(intermediate_size=32, **shape)),
            "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=32, **shape)),
            "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**shape)),
            "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(ffn_dim=32, **shape)),
        }[kind]().eval()
        config = MemoryConfig(
            **{"heads_per_order": 2, "table_rows": 7, "embedding_dim": 4} | options
        )
        memory = attach_memory(model, config, canonical_token_ids(tokenizer, size))
        store = HostStore(memory.layout, memory.canonical)
        torch.from_numpy(store.tables).normal_()
        torch.nn.init.normal_(memory.convolution)
        torch.nn.init.normal_(memory.value.bias)
        memory.use_tables(store)
        return model

    return build


def flip_a_bit(path, place=-1):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
