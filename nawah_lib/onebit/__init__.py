"""LoRA through a packed GGUF model. The names below import torch only when used."""

from nawah_lib.runs import lazy_names

# The probe's defaults stand here, where settings and flags can read them without torch.
PROBE_TEXT = "A single bit for each weight still lets a gradient through to the adapter."
MICRO_BATCH = 8  # In tokens
CONVERTED_TYPES = ("F16", "BF16", "Q8_0", "Q4_0", "Q2_0", "Q1_0")
_MODULES = {
    "model": ["load_model"],
    "vocabulary": ["load_tokenizer"],
    "container": ["Ternary"],
    "q1": ["BLOCK", "expand", "quantise"],
    "layers": ["lora_parameters", "pack_linear", "packed_layers"],
    "adapter": ["create_adapter", "save_adapter"],
    "data": ["marked", "read_examples", "split_examples"],
    "finetune": ["FinetuneJob", "generate"],
    "probe": ["run_probe"],
    "chat": ["Chat"],
    "convert": ["convert_model"],
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
