"""Refuse a run that must fail, before any stage of it starts. Torch is imported only if need be."""

from nawah_lib.bins.tokens import open_tokens
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import expand
from nawah_lib.runs.machine import GIB, available_memory_gib, require_disk
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.tokenizer.folder import special_ids

_RUNTIME_GIB = 0.5  # Python, torch and transformers


def check_run(settings: PretrainSettings) -> None:
    """Check the named files, the device, the memory and the disk."""
    for names in settings.bins.values():
        open_tokens(names)
    if settings.tokenizer_dir:
        special_ids(settings.tokenizer_dir)
    for pattern in settings.tasks or ():
        if not expand(pattern):
            raise InputError(f"{pattern}: no such file. Check the paths in tasks.")
    if settings.device.startswith("cuda") or (settings.nproc > 1 and settings.device == "auto"):
        _device_type(settings)
    _check_memory(settings)
    if not settings.bench:
        # Three checkpoints exist for a moment, each with the weights and two moments.
        require_disk(settings.folder, 10 * 4 * _parameters(settings), "saving checkpoints")


def _device_type(settings: PretrainSettings) -> str:
    from nawah_lib.training.devices import choose_device

    return choose_device(settings.device, settings.nproc - 1).type


def _parameters(settings: PretrainSettings) -> int:
    return settings.hidden_size * (34_000 + 12 * settings.num_layers * settings.hidden_size)


def _least_memory_gib(settings: PretrainSettings, micro_batch: int) -> float:
    """Return a low estimate, so that a run that would have fitted is never refused."""
    bytes_per_unit = 36 if settings.recipe == "fast" else 64  # Activations kept for backward
    units = micro_batch * settings.seq_len * settings.num_layers * settings.hidden_size
    each = _RUNTIME_GIB + (16 * _parameters(settings) + bytes_per_unit * units) / GIB
    return settings.nproc * each


def _check_memory(settings: PretrainSettings) -> None:
    # Linux kills a process that outgrows the memory, so on a CPU there is no error to catch.
    size, free = settings.micro_batch_size(settings.processes), available_memory_gib()
    needed = _least_memory_gib(settings, size)
    if needed <= free or _device_type(settings) != "cpu":
        return
    each = settings.chunks_per_step // settings.processes
    fitting = [
        n for n in range(1, size) if each % n == 0 and _least_memory_gib(settings, n) < free / 2
    ]
    remedy = "Lower seq_len, hidden_size, num_layers or nproc."
    if fitting:
        remedy = f"Try micro_batch {fitting[-1]} with grad_accum {each // fitting[-1]}."
    raise InputError(
        f"Out of memory: micro_batch {size} of {settings.seq_len:,} tokens needs at least "
        f"{needed:,.1f} GiB, and {free:,.1f} GiB is free. {remedy}"
    )
