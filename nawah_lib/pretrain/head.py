"""A text's vector: a weighted mean of its tokens' embeddings, projected. No layer runs for it.

It is saved as sentence-transformers modules, so `SentenceTransformer` gives the same vectors.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.forward import evaluating
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import write_json
from nawah_lib.training.models import VECTORS_KEY
from nawah_lib.training.vectors import TextVectors

HEAD = "text_head"  # The attribute under which a model holds its head while it trains
_COMMON = 1e-3  # A token of this frequency counts half as much as a rare one.
_SPECIAL_WEIGHT = 1e-3
_PACKAGE = "sentence_transformers.models"


def frequency_weights(data: Data) -> Tensor:
    """Return a weight for each token that falls with its frequency; special ones hardly count."""
    weights = _COMMON / (_COMMON + data.frequencies)
    weights[list(data.vocabulary.specials)] = _SPECIAL_WEIGHT
    return torch.from_numpy(weights.astype(np.float32))


def has_text_vectors(model: Any) -> bool:
    """Tell whether the run that made a loaded model trained its text vectors."""
    return getattr(model.config, VECTORS_KEY, False)


def takes_head(model: Any) -> bool:
    """Tell whether a model's first hidden states are the output of its module `embeddings`."""
    ids = torch.arange(2, device=model.device)[None]
    with torch.no_grad(), evaluating(model), suppress(AttributeError, TypeError):
        first = model.base_model(input_ids=ids, output_hidden_states=True).hidden_states[0]
        return torch.equal(first, model.base_model.embeddings(input_ids=ids))
    return False


class TextHead(nn.Module):
    """A learnt weight for each token, and a matrix. `states` are the embedding layer's."""

    def __init__(self, weights: Tensor, projection: Tensor) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(weights.log())
        self.projection = nn.Parameter(projection.clone())

    def forward(self, states: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        weights = nn.functional.embedding(input_ids, self.log_weights[:, None]).exp()
        return ((weights * attention_mask[..., None]).mT @ states)[:, 0] @ self.projection.T

    def save(self, folder: Path, tokens: Sequence[str]) -> None:
        """Write the modules that follow the model in `folder`. `tokens` spell its ids."""
        out, width = self.projection.shape
        weights = [float(f"{weight:.6g}") for weight in self.log_weights.exp().tolist()]
        options = {
            "WordWeights": {
                "vocab": tokens,
                "word_weights": dict(zip(tokens, weights, strict=True)),
            },
            "Pooling": {"embedding_dimension": width, "pooling_mode": "mean"},
            "Dense": {"in_features": width, "out_features": out, "bias": False}
            | {"activation_function": "torch.nn.modules.linear.Identity"},
            "Normalize": {},
        }
        paths = {"Transformer": ""} | {kind: f"{n}_{kind}" for n, kind in enumerate(options, 1)}
        for kind, values in options.items():
            write_json(folder / paths[kind] / "config.json", values)
        matrix = {"linear.weight": self.projection.detach().cpu().contiguous()}
        save_file(matrix, folder / paths["Dense"] / "model.safetensors")
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"{_PACKAGE}.{kind}"}
            for number, (kind, path) in enumerate(paths.items())
        ]
        write_json(folder / "modules.json", modules)
        reading = {"text": {"method": "forward", "method_output_name": ["hidden_states", 0]}}
        write_json(
            folder / "sentence_bert_config.json",
            {"modality_config": reading, "module_output_name": "token_embeddings"},
        )


def new_head(model: Any, data: Data) -> TextHead | None:
    """Return an untrained head, or None if the model's vectors must come from its layers."""
    if not takes_head(model):
        return None
    return TextHead(frequency_weights(data), torch.eye(model.config.hidden_size))


def trained_head(model: Any, name: str) -> TextHead | None:
    """Return the head that was saved with the model `name`, if its vectors come from one."""
    with suppress(InputError):  # Modules that we do not know are not ours.
        saved = TextVectors(model, name)
        if not saved.runs_layers and saved.word_weights is not None and len(saved.after):
            return TextHead(
                saved.word_weights[:, 0], saved.after.get_parameter("0.weight").detach()
            )
    return None
