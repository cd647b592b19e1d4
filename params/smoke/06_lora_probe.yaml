run_dir: outputs/smoke
profile: smoke
steps: 4
seq_len: 64
holdout_tokens: 128
new_tokens: 4
