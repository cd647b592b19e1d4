"""Comparisons: downstream scores, the n-gram ablation and the tokenizer tables."""
