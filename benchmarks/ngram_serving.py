"""How much of a 4 GiB table file a process holds while it serves from it."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import Row, report
from benchmarks.learning_data import LANGUAGES, data_parser, prepare
from nawah_lib import ngram
from nawah_lib.runs.machine import require_disk
from nawah_lib.tokenizer.folder import load_tokenizer

MEMORY = ngram.MemoryConfig(heads_per_order=8, table_rows=2**20, embedding_dim=64)
PIECE, GENERATED = 512, 256


class MadeUpTables:
    """Rows that follow from their number, so that writing 4 GiB of them needs no memory."""

    def __init__(self, memory: ngram.NGramMemory) -> None:
        self.layout, self.canonical = memory.layout, memory.canonical

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        return (rows % 1009 / 1009)[..., None] * torch.linspace(-1, 1, self.layout.embedding_dim)


def save_model(tokenizer_dir: Path, folder: Path) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=32_000,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model, tokenizer = LlamaForCausalLM(config).eval(), load_tokenizer(tokenizer_dir)
    memory = ngram.attach_memory(model, MEMORY, ngram.canonical_token_ids(tokenizer, 32_000))
    memory.use_tables(MadeUpTables(memory))
    require_disk(folder, 4 * memory.layout.total_rows * MEMORY.embedding_dim, "the table file")
    ngram.save_memory_model(model, tokenizer, folder)
    return model


def private_mib() -> float:
    return psutil.Process().memory_full_info().uss / 2**20


@torch.no_grad()
def main() -> None:
    parser = data_parser(__doc__)
    args = parser.parse_args()
    data = prepare(args.data, args.work / "data")
    text = [np.fromfile(data / f"{code}-valid.bin", "<u2", 64 * PIECE) for code in LANGUAGES]
    pieces = torch.from_numpy(np.concatenate(text).astype(np.int64)).view(-1, 1, PIECE)
    options = {"max_new_tokens": GENERATED, "min_new_tokens": GENERATED, "do_sample": False}
    with tempfile.TemporaryDirectory(dir=args.work) as name:
        original = save_model(data / "tokenizer", Path(name))
        expected = original.generate(pieces[0], **options)  # Also loads all code that serving uses
        size = (Path(name) / "ngram_tables.safetensors").stat().st_size
        before = private_mib()
        model = ngram.load_memory_model(name)
        assert torch.equal(model.generate(pieces[0], **options), expected)
        held = []
        for piece in pieces:
            model(piece, logits_to_keep=1)
            held.append(private_mib() - before)
    method = (
        f"Greatest growth of private memory (USS, the model included) from before loading, while "
        f"a model with {size / 2**30:.2f} GiB of tables generates {GENERATED} tokens and reads "
        f"{pieces.numel():,} tokens of the valid files."
    )
    measure = "Private memory while serving from a 4 GiB table file"
    report("ngram_serving", [Row(measure, "MiB", max(held), "the limit", 300, method, at_most=1)])


if __name__ == "__main__":
    main()
