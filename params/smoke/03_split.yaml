run_dir: outputs/smoke
profile: smoke
num_splits: 2
