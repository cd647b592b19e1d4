"""Write a classifier or an encoder as ONNX, which onnxruntime runs without torch."""

import json
import logging
import os
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit, softmax
from tokenizers import Tokenizer
from torch import Tensor, nn

from nawah_lib.evaluate.predictor import (
    EXPORT_KEY,
    FORMAT_VERSION,
    ONNX_FILE,
    Predictor,
    load_predictor,
    predictor_of,
    require,
    sample_sentences,
)
from nawah_lib.evaluate.saved import SavedModel, save_tokenizer
from nawah_lib.evaluate.windows import WINDOWS_KEY, Array, Text, as_batch, as_texts, is_blank
from nawah_lib.runs.errors import InputError, one_line_if_stopped
from nawah_lib.runs.files import model_location, remove, write_json
from nawah_lib.runs.publish import publishing
from nawah_lib.tokenizer.folder import PREFIX_SPACE

CHECKED_TEXTS = 256
# The most that outputs may differ on average, without and with int8; see `_agreement`.
_LIMITS = {False: 0.001, True: 0.05}
_NOISE = 0.1  # The largest squared error, as a part of the outputs' variance over the texts


@one_line_if_stopped("exporting")
def export_model(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    int8: bool = False,
    texts: Sequence[Text] = (),
    inputs: Sequence[str] = (),
) -> dict[str, Any]:
    """Write model.onnx, the tokenizer and config.json, and return the size and the agreement.

    A classifier gives `logits`, and an encoder `vectors`, as `TextVectors` defines them.
    Nothing is written unless the result agrees with the original on `texts`, which are the
    embedded sample's by default. `out` must hold neither the model nor a file in `inputs`.
    """
    require("onnx")
    require("onnxruntime")
    saved = SavedModel(name := model_location(model))
    if hasattr(saved.config, "ngram_orders"):
        raise InputError(f"{name}: an n-gram memory cannot be exported. Name a stock model.")
    original = predictor_of(name, saved)
    if not len(texts):
        own = sample_sentences()
        texts = [*pairwise(own)] if original.pairs else [*own]
    if not (texts := [text for text in as_texts(texts) if not is_blank(text)]):
        raise InputError("The texts to check the export on are all blank. Give some others.")
    # In the order given, so that long and short texts meet in a batch and padding is tried.
    texts = texts[:: -(-len(texts) // CHECKED_TEXTS)]
    batches = [texts[start : start + 8] for start in range(0, len(texts), 8)]
    how = asdict(original.windowing(original.pairs))
    with publishing(Path(out), "export", inputs=[name, *inputs]) as partial:
        expected = np.concatenate([_outputs(original, batch) for batch in batches])
        _write_tokenizer(saved, partial)
        graph = partial / ONNX_FILE
        _write_graph(saved, _batch(original, ["a b c d e f", "a"]), graph, int8)
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, "int8": int8}
        record["shared_scale"] = int8 and saved.runs_layers  # Of a batch's activations
        settings = original.config | {WINDOWS_KEY: how, EXPORT_KEY: record}
        # In a browser transformers.js would look for a file with another name.
        settings["transformers.js_config"] = {"dtype": "fp32"}
        write_json(partial / "config.json", settings)
        exported = load_predictor(partial)
        # In int8 a batch's activations share a scale, so a text alone has other outputs.
        ways = {"in padded batches": batches, "on single texts": [[text] for text in texts]}
        checks = []
        for way, feeds in ways.items():
            found = np.concatenate([_outputs(exported, batch) for batch in feeds])
            checks.append(_agreement(saved, expected, found))
            # Flat probabilities, and vectors that all point one way, are close whatever the text.
            variance = expected.var(axis=0).mean() if len(set(texts)) >= 8 else np.inf
            noise = np.square(found - expected).mean() / max(variance, 1e-12)
            difference = checks[-1]["mean_difference"]
            if not (difference <= _LIMITS[int8] and noise <= _NOISE):
                raise InputError(
                    f"{name}: {way} the export's outputs differ from the original's by "
                    f"{difference:.3g} on average (the limit is {_LIMITS[int8]}) and by "
                    f"{noise:.0%} of their variance ({_NOISE:.0%}), so nothing was written. "
                    f"{'Export it without int8.' if int8 else 'Run it with torch.'}"
                )
        record["bytes"] = graph.stat().st_size
        record["agreement"] = {"texts": len(texts), **checks[0], "single_texts": checks[1]}
        write_json(partial / "config.json", settings)
        (partial / "onnx").mkdir()  # Where transformers.js looks
        shutil.copyfile(graph, partial / "onnx" / ONNX_FILE)
    return record


def describe_export(record: dict[str, Any]) -> str:
    """Say what `export_model` returned."""

    def compared(found: dict[str, float]) -> str:
        outputs = "their vectors' cosine falls short of 1 by"
        if (same := found.get("same_label")) is not None:
            outputs = f"{same:.1%} of the answers are the same, and probabilities move by"
        mean, largest = found["mean_difference"], found["largest_difference"]
        return f"{outputs} {mean:.2g} on average and {largest:.2g} at most"

    found = record["agreement"]
    return (
        f"The model takes {record['bytes'] / 1e6:.2f} MB. Against the original, on "
        f"{found['texts']} texts in padded batches, {compared(found)}. One by one, "
        f"{compared(found['single_texts'])}."
    )


def _batch(model: Predictor, texts: Sequence[Text]) -> dict[str, Array]:
    """Return the first window of each text, as one batch."""
    splitter, how = model.splitter(pair := not isinstance(texts[0], str)), model.windowing(pair)
    return as_batch([next(splitter.split(own, how)) for own in splitter.sides(texts)], model.pad_id)


def _outputs(model: Predictor, texts: Sequence[Text]) -> Array:
    """Return the outputs of one batch. A tagger's have a row for each token, less padding."""
    outputs = model.run(batch := _batch(model, texts))
    return outputs[batch["attention_mask"] == 1] if outputs.ndim == 3 else outputs


def _agreement(saved: SavedModel, old: Any, new: Any) -> dict[str, float]:
    """Compare outputs: vectors by 1 - cosine, and logits by the probability that has moved."""
    same = {"same_label": np.mean(old.argmax(axis=1) == new.argmax(axis=1))}
    if saved.output == "vectors":
        same, lengths = {}, np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
        difference = np.abs(1 - (old * new).sum(axis=1) / lengths)
    elif saved.config.problem_type == "multi_label_classification" or old.shape[1] == 1:
        same = {"same_label": np.mean(((old > 0) == (new > 0)).all(axis=1))}
        difference = np.abs(expit(old) - expit(new)).max(axis=1)
    else:
        difference = np.abs(softmax(old, axis=1) - softmax(new, axis=1)).sum(axis=1) / 2
    figures = {"mean_difference": difference.mean(), "largest_difference": difference.max(), **same}
    return {name: float(value) for name, value in figures.items()}


def _write_tokenizer(saved: SavedModel, folder: Path) -> None:
    """Write a tokenizer.json that truncates, pads and reads special tokens as the original does."""
    save_tokenizer(saved.tokenizer, saved.max_length, folder)
    remove(folder / PREFIX_SPACE)
    own = saved.tokenizer.backend_tokenizer
    layout = json.loads(own.to_str())
    # The file has no switch for reading "<mask>" as text, but it matches only the tokens it lists.
    layout["added_tokens"] = [
        token
        for token in layout["added_tokens"]
        if not token["special"] or own.model.token_to_id(token["content"]) is None
    ]
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.enable_truncation(saved.max_length, direction=saved.tokenizer.truncation_side)
    pad = saved.tokenizer.pad_token
    tokenizer.enable_padding(pad_id=saved.tokenizer.pad_token_id, pad_token=pad)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


class Int8Embedding(nn.Module):
    """A table in int8, with a scale for each column and each row.

    With one scale for the table or for a row, a few large dimensions would round the others away.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.centre = weight.mean(dim=0)
        self.columns = weight.std(dim=0, correction=0).clamp(min=1e-12)
        standard = (weight - self.centre) / self.columns
        self.rows = standard.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
        self.codes = (standard / self.rows).round().to(torch.int8)

    def forward(self, ids: Tensor) -> Tensor:
        return self.codes[ids].float() * self.rows[ids] * self.columns + self.centre


class _AtEachToken(nn.Module):
    """Also gives a text's vector at each of its tokens, for pipelines that pool by themselves."""

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self.saved = saved
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        vectors = self.saved(*inputs)
        return vectors, vectors[:, None] + torch.zeros_like(inputs[0])[..., None]


@torch.no_grad()
def _write_graph(saved: SavedModel, example: dict[str, Array], path: Path, int8: bool) -> None:
    """Trace `saved`, which is used up."""
    saved.drop_mean_layer()
    saved.model.set_attn_implementation("eager")  # The form that the optimiser knows
    for name, table in list(saved.model.named_modules()):
        if type(table) is nn.Embedding:
            if name.endswith("position_embeddings"):  # RoBERTa's start after the padding id.
                table.weight.data = table.weight[: saved.max_length + (table.padding_idx or 0) + 1]
            if int8:
                saved.model.set_submodule(name, Int8Embedding(table.weight))
    batch = saved.inputs(example)
    axes = {name: {0: "batch", 1: "length"} for name in batch}
    axes[saved.output] = {0: "batch", 1: "length"} if saved.tags else {0: "batch"}
    graph: nn.Module = saved
    if saved.vectors:
        graph, axes["token_embeddings"] = _AtEachToken(saved), {0: "batch", 1: "length"}
    logging.disable(logging.WARNING)  # The check judges the result, whatever these tools remark.
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph,
                tuple(batch.values()),
                path,
                input_names=list(batch),
                output_names=[name for name in axes if name not in batch],
                dynamic_axes=axes,
                opset_version=17,
                dynamo=False,
            )
        if int8 and saved.runs_layers:
            _quantise(path, saved.config.num_attention_heads, saved.config.hidden_size)
    finally:
        logging.disable(logging.NOTSET)


def _quantise(path: Path, heads: int, width: int) -> None:
    """Fuse a graph's attention, and give its layers int8 weights with a scale for each output."""
    from onnx.helper import make_node
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.enable_bias_skip_layer_norm = False
    graph = optimize_model(str(path), "bert", heads, width, options, opt_level=0)
    # Attention is found by way of this fusion, but its kernel takes twice the time of its parts.
    # An Add would be fused again on loading, and a Sum is not.
    for node in graph.get_nodes_by_op_type("SkipLayerNormalization"):
        total = node.output[3] if node.output[3:] else f"{node.name}_sum"  # Pre-norm layers use it.
        graph.add_node(make_node("Sum", node.input[:2], [total]))
        node.op_type, node.domain = "LayerNormalization", ""
        node.input[:2], node.output[1:] = [total], []
    graph.save_model_to_file(str(path))
    head = [f"{node.name}_MatMul" for node in graph.get_nodes_by_op_type("Gemm")]
    quantize_dynamic(
        path,
        path,
        ["MatMul", "Attention"],
        per_channel=True,
        reduce_range=True,  # Or sums overflow on processors that lack VNNI
        nodes_to_exclude=head,
        extra_options={"DefaultTensorType": 1},  # float32, for the fused nodes' outputs
    )
