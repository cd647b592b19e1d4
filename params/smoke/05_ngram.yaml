run_dir: outputs/smoke
profile: smoke
table_rows: 1024
embedding_dim: 4
max_steps: 4
hidden_size: 32
seq_len: 32
