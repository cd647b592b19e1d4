"""Masked-language-model pretraining: data, recipes, the method, and the job that joins them."""
