"""The ablation of an n-gram memory: its arms, text, models, runs and verdict."""
