run_dir: outputs/full
profile: full
vocab_sizes: [8192, 16384, 32768, 50256, 100512]
