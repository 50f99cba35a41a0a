"""Sweeps, baselines, workload replay, predictions and their reports. Used by the commands."""
