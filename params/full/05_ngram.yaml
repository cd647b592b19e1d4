run_dir: outputs/full
profile: full
# 262 million tokens a run. The tables take 25 GiB of host memory in training, and 50 GiB on disk.
heads_per_order: 4
table_rows: 16777216
embedding_dim: 16
hidden_size: 128
num_layers: 8
seq_len: 2048
chunks_per_step: 32
max_steps: 4000
rate_scale: 0.5
holdout_chunks: 512
survey_tokens: 10000000
seeds: null
