run_dir: outputs/wiki
profile: wiki
vocab_sizes: [8192, 16384, 32768, 50256, 100512]
