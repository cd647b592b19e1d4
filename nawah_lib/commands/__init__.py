"""The commands of `nawah`, by subject. `cli` imports one only when it is chosen."""
