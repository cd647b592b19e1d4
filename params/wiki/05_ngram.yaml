run_dir: outputs/wiki
profile: wiki
# In two million tokens few trigrams recur, so one large table of bigrams does best.
orders: [2]
heads_per_order: 1
table_rows: 2097152
embedding_dim: 64
hidden_size: 64
chunks_per_step: 16
max_steps: 1100
holdout_chunks: 512
