run_dir: outputs/full
profile: full
corpora:
  ar: hf://datasets/HuggingFaceFW/fineweb-2/data/arb_Arab/train/*.parquet
  en: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet
vocab_size: 32000
# The reference's tokenizer changes no text, and learns from the start of the files.
normal_form: lossless
sampling: start
