run_dir: outputs/wiki
profile: wiki
num_splits: 8
split_by_documents: true
balance: true
