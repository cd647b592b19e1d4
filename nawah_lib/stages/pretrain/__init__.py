"""The stage 04_pretrain."""
