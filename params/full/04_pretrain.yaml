# The reference recipe, exactly: one pass over 5B tokens of each language is 38,130 steps.
run_dir: outputs/full
profile: full
recipe: reference
seq_len: 2048
chunks_per_step: 128
micro_batch: 16
grad_accum: 8
max_steps: 0
learning_rate: 6.0e-4
warmup_steps: 2000
holdout_chunks: 2048
share: 0.5
sampling: start
save_steps: 250
eval_steps: 1000
