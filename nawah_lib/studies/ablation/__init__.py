"""Does the n-gram memory help? The study behind 05_ngram."""
