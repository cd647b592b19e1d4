run_dir: outputs/full
profile: full
# The stand-in on the embedded sample. For a real model, set model and train_data.
steps: 150
eval_steps: 25
save_steps: 25
