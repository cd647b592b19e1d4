run_dir: outputs/full
profile: full
max_tokens: 5000000000
