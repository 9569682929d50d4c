"""Metrics, variants, calibration, compiling and MLflow tracking."""
