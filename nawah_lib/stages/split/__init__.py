"""The stage 03_split."""
