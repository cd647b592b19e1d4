run_dir: outputs/wiki
profile: wiki
corpora:
  ar: hf://datasets/wikimedia/wikipedia/20231101.ar/train-*.parquet
  en: hf://datasets/wikimedia/wikipedia/20231101.en/train-*.parquet
vocab_size: 32000
max_words: 20000000
