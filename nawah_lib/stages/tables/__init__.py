"""The stage 07_tables."""
