run_dir: outputs/smoke
profile: smoke
seq_len: 64
chunks_per_step: 8
max_steps: 12
holdout_chunks: 16
eval_steps: 6
task_options: {seeds: 1, epochs: 1, max_length: 32}
