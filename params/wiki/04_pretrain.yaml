run_dir: outputs/wiki
profile: wiki
recipe: embed
seq_len: 128
chunks_per_step: 32
max_steps: 3000
holdout_chunks: 1024
