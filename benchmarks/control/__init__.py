"""Trained checkpoints on control tasks, with logs to evaluate them from and true values from rollouts."""
