"""Training for `train`, `distil` and the studio. `run.run_training` is the entry point."""
