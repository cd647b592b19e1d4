run_dir: outputs/quick
profile: quick
