"""The training loop, checkpoints, optimisers and blocked loss that all trained stages share."""
