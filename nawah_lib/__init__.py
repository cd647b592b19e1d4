"""Nawah: from Arabic and English text to tokenizers, token bins and small models."""

from nawah_lib import _released

_released.install()
