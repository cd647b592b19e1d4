run_dir: outputs/full
profile: full
max_tokens: 5000000000
# The reference stream: the first documents of each corpus, copies included.
sampling: start
deduplicate: false
