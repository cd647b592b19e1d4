run_dir: outputs/full
profile: full
num_splits: 8
split_by_documents: true
balance: true
