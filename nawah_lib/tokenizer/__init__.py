"""The pre-token dictionary, plain and aligned BPE, segmenters and fertility."""
