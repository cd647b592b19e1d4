"""Masked-language-model pretraining: stream, masking, model, recipes and held-out loss."""
