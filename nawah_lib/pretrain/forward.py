"""Make any transformers masked model's own `forward` quick, with its hooks and modules in place.

Its output layer runs at the labelled positions alone, over a sample of the vocabulary if the batch
has one, and all logits are computed only if they are read. Its attention runs by our kernel.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from nawah_lib.pretrain.attention import HEAD_WIDTH, attend, runs_native
from nawah_lib.pretrain.fused import output_loss
from nawah_lib.runs.files import is_users_file
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.compat import CACHE
from nawah_lib.training.devices import seeded
from nawah_lib.training.job import Batch

_OURS = "nawah"  # Among transformers' implementations of attention
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class LazyOutput:
    """Stands for a masked model's output. Its `loss` and `logits` are computed when first read."""

    def __init__(self, output: Any, layer: nn.Linear, states: Tensor, batch: Batch) -> None:
        self._output, self._layer, self._states, self._batch = output, layer, states, batch

    def _labelled_states(self) -> Tensor:
        return self._states.flatten(0, -2).index_select(0, self._batch["rows"])

    @cached_property
    def loss(self) -> Tensor:
        """The mean cross-entropy at the labels."""
        total = output_loss(self._layer, self._labelled_states(), self._batch)
        return total / len(self._batch["rows"])

    @cached_property
    def logits(self) -> Tensor:
        """The logits of all ids at all positions."""
        return self._layer(self._states)

    def labelled_logits(self) -> Tensor:
        """Return the logits of all ids at the labelled positions, in reading order."""
        return self._layer(self._labelled_states())

    def _whole(self) -> Any:
        return replace(self._output, loss=self.loss, logits=self.logits)

    def __getitem__(self, key: Any) -> Any:
        return self.loss if key in (0, "loss") else self._whole()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __getattr__(self, name: str) -> Any:
        is_field = name in self._output.__dataclass_fields__
        return getattr(self._output if is_field else self._whole(), name)


def labelled(labels: Tensor) -> Batch:
    """Return the `rows` of the flattened labels that are not ignored, and those `labels`."""
    rows = (labels.flatten() != IGNORE).nonzero()[:, 0]
    return {"rows": rows, "labels": labels.flatten()[rows]}


def hooks_of(*modules: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that these very modules have."""
    return [hook for one in modules for kind in _HOOKS for hook in getattr(one, kind).values()]


def _path_to(module: nn.Module, model: nn.Module) -> list[nn.Module]:
    """Return a module, and those of a model that hold it."""
    return [one for one in model.modules() if module in one.modules()]


def _is_stock(module: nn.Module) -> bool:
    forward = type(module).forward
    files = (one.__code__.co_filename for one in (forward, inspect.unwrap(forward)))
    return "forward" not in vars(module) and not any(map(is_users_file, files))


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Give one module another `forward`, with the signature of its own, inside the block."""
    own = vars(module).get("forward")
    vars(module)["forward"] = update_wrapper(partial(forward), module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": own} if own else {})


class _Head:
    """The output layer of one masked model, and the modules that its logits pass through."""

    def __init__(self, model: Any) -> None:
        self.model, self.layer = model, model.get_output_embeddings()
        self.path = _path_to(self.layer, model)

    def forward(self, known: Callable[[Tensor], Batch], *args: Any, **given: Any) -> Any:
        """Call the model, and keep the states that reach its output layer from passing it."""
        own, seen = partial(type(self.model).forward, self.model, *args), []
        if given.get("labels") is None or given.get("return_dict") is False:
            return own(**given)
        if hooks_of(*self.path):  # They are owed all logits.
            return own(**given)
        with _replaced(self.layer, lambda states: seen.append(states) or states[..., :0]):  # type: ignore[func-returns-value]
            output = own(**given | {"labels": None})
        return LazyOutput(output, self.layer, seen[0], known(given["labels"]))

    @torch.no_grad()
    def agrees(self) -> bool:
        """Tell whether `forward` gives the model's own loss and logits, in evaluation mode."""
        if type(self.layer) is not nn.Linear or hooks_of(*self.path):
            return False
        if not all(map(_is_stock, self.path)):
            return False
        ids = torch.randint(self.layer.out_features, (2, 8), device=self.layer.weight.device)
        given = {"input_ids": ids, "labels": ids.roll(1).index_fill(1, ids.new_ones(1), IGNORE)}
        try:
            with seeded(0):
                own = self.model(**given)
            with seeded(0):
                ours = self.forward(labelled, **given)
            pairs = (own.loss, ours.loss), (own.logits, ours.logits)
            return all(torch.allclose(*pair, rtol=1e-5, atol=1e-5) for pair in pairs)
        except Exception:  # A head that does more to its logits, or a hook for one length only
            return False


class QuickForward:
    """Speeds up `network` and any masked model inside it, such as a generator, where it can."""

    def __init__(self, network: Any, on: bool, compiler: Callable[[Any], Any] | None) -> None:
        self.on = on
        models = [one for one in network.modules() if on and isinstance(one, PreTrainedModel)]
        with seeded(0), evaluating(network):
            heads = (_Head(one) for one in models if one.get_output_embeddings() is not None)
            self.heads = [head for head in heads if head.agrees()]
        bases = [head.model.base_model for head in self.heads] if compiler else []
        self._compiled = {base: compiler(base.forward) for base in bases if compiler}
        self._configs = [
            one.config
            for one in models
            if one._supports_attention_backend and one.config._attn_implementation == "sdpa"
        ]
        self._set_attention(_OURS)
        # RoFormer has no interface for attention, and its rotations take longer than the rest.
        self._rotary = [
            one
            for one in (network.modules() if on else ())
            if type(one).__name__ == "RoFormerSelfAttention" and _is_stock(one)
        ]
        for one in self._rotary:
            one.forward = partial(_rotary_attention, one, _path_to(one, network))

    def _set_attention(self, name: str) -> None:
        for config in self._configs:
            config._attn_implementation = name

    def turn_off(self) -> None:
        """Leave the models as transformers runs them."""
        self._set_attention("sdpa")
        while self._rotary:
            del self._rotary.pop().forward
        self.on, self.heads, self._compiled = False, [], {}

    def serves(self, model: Any) -> bool:
        """Tell whether a masked model's output layer can run at the labels alone."""
        return any(head.model is model for head in self.heads)

    @contextmanager
    def running(self, batch: Batch | None = None) -> Iterator[list[LazyOutput]]:
        """Inside the block, a model that is given labels is quick. Yields its outputs so far.

        The `rows` and `places` of a `batch`, and any sample in it, serve for its unchanged labels.
        """
        outputs: list[Any] = []
        version = batch["labels"]._version if batch else 0

        def known(labels: Tensor) -> Batch:
            if batch and labels is batch["labels"] and labels._version == version:
                return batch | {"labels": batch["places"]}
            return labelled(labels)

        def forward(head: _Head, *args: Any, **given: Any) -> Any:
            outputs.append(head.forward(known, *args, **given))
            return outputs[-1]

        with ExitStack() as stack:
            for head in self.heads:
                stack.enter_context(_replaced(head.model, partial(forward, head)))
            for base, compiled in self._compiled.items() if batch else ():
                stack.enter_context(_replaced(base, compiled))
            yield outputs

    def reads_the_loss(self, loss: Callable[[], Any], batch: Batch) -> bool:
        """Tell whether a loss takes a model's cross-entropy at the batch's labels from us."""
        with self.running(batch) as outputs:
            loss()
        lazy = (vars(one) for one in outputs if isinstance(one, LazyOutput))
        return any("loss" in one and "places" in one["_batch"] for one in lazy)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode inside the block."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def showing_attention(network: nn.Module) -> Iterator[None]:
    """Inside the block, let `output_attentions=True` give the weights, which no kernel keeps."""
    configs = [one.config for one in network.modules() if isinstance(one, PreTrainedModel)]
    before = [config._attn_implementation for config in configs]
    for config in configs:
        if config._attn_implementation in ("sdpa", _OURS):
            config._attn_implementation = "eager"
    try:
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation = name


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Use our kernel for plain attention. Tensors are [batch, heads, length, width]."""
    if (
        query.is_cpu
        and not torch.compiler.is_compiling()
        and all(one is None for one in (mask, *map(options.get, ("softcap", "position_bias"))))
        and not (getattr(module, "is_causal", True) or options.get("is_causal"))
        and not options.get("dropout")
        and options.get("scaling") in (None, HEAD_WIDTH**-0.5)
        and len({(one.shape, one.dtype) for one in (query, key, value)}) == 1
        and runs_native(query.dtype, *key.shape[2:])
    ):
        return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)), None
    return sdpa_attention_forward(module, query, key, value, mask, **options)


def _rotary_attention(
    module: Any, path: list[nn.Module], hidden: Tensor, *args: Any, **given: Any
) -> tuple[Tensor, Tensor | None]:
    """Do the work of RoFormer's attention, unless something needs its weights or a mask."""
    mask, sinusoids = given.get("attention_mask"), given.get("sinusoidal_pos")
    if (
        args
        or sinusoids is None
        or not hidden.is_cpu
        or torch.compiler.is_compiling()
        or given.get("output_attentions")
        or any(given.get(name) is not None for name in ("encoder_hidden_states", CACHE))
        or (mask is not None and mask.any())
        or type(module.dropout) is not nn.Dropout
        or hooks_of(module.dropout, *path)
    ):
        return type(module).forward(module, hidden, *args, **given)
    sines, cosines = sinusoids[0, 0, :, None].float().chunk(2, -1)  # (length, 1, width / 2)
    turns = torch.complex(cosines, sines)

    def heads(projection: nn.Module, rotated: bool = True) -> Tensor:
        states = projection(hidden).unflatten(2, (module.num_attention_heads, -1))
        if not rotated:
            return states
        pairs = torch.view_as_complex(states.float().contiguous().unflatten(3, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(3).to(states.dtype)

    parts = heads(module.query), heads(module.key), heads(module.value, module.rotary_value)
    return attend(*parts, module.dropout.p * module.dropout.training).flatten(2), None


AttentionInterface.register(_OURS, _attention)
AttentionMaskInterface.register(_OURS, sdpa_mask)
