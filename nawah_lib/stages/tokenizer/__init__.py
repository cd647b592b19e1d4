"""The stage 01_tokenizer."""
