# The shipped encoder, for pretrained.ipynb. The manual's benchmarks page describes `data/`.
sentences:  # These translations are also text for the tokenizer and the masked loss.
  - data/parallel/assistant-train.tsv
  - data/parallel/biographies-train.tsv
  - data/parallel/health-train.tsv
01_tokenizer:
  corpora:
    ar: [data/corpus/ar-train-*.jsonl.gz]
    en: [data/corpus/en-train-*.jsonl.gz]
  valid_corpora:
    ar: data/corpus/ar-valid.jsonl.gz
    en: data/corpus/en-valid.jsonl.gz
  vocab_size: 32000
  # Whatever holds a dev or test row of these is left out of the text and the translations.
  tasks: [data/tagging/*, data/tasks/*, data/intents/*.tsv]
  task_options:
    retrieval: [data/parallel/tatoeba-test.tsv]
02_bins:
  exclude: [data/intents/dialects/*.tsv]
04_pretrain:
  teacher: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  pairs: [data/parallel/*-train.tsv]
  tasks: []
  chunks_per_step: 64
  max_steps: 5500
  holdout_chunks: 512
  recipe_options:
    texts_per_chunk: 16
    text_passes: 20
