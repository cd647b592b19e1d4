"""The stage 05_ngram."""
