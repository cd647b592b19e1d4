run_dir: outputs/wiki
profile: wiki
# Far more than a laptop trains on, and a small part of what the Hub holds.
max_tokens: 100000000
