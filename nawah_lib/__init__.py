"""Nawah: from Arabic and English text to tokenizers, token bins and small models."""
