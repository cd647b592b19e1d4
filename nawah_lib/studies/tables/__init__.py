"""The grid of morphologically aligned tokenizers, and the tables that compare them."""
