run_dir: outputs/smoke
profile: smoke
