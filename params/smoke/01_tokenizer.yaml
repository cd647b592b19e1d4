run_dir: outputs/smoke
profile: smoke
vocab_size: 1024
morfessor_types: 500
