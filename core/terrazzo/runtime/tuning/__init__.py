"""The parts of `@autotune` and `@heuristics`: configs, trials that leave no trace, and stored results."""
