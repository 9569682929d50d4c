"""Runs and outcomes, log readers, datasets, and the synthetic example plant."""
