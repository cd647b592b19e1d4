run_dir: outputs/smoke
profile: smoke
vocab_sizes: [512, 1024]
alphas: [0.0, 0.5, 1.0]
morfessor_types: 1000
