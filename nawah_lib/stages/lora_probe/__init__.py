"""The stage 06_lora_probe."""
