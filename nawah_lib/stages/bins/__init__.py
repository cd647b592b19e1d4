"""The stage 02_bins."""
