"""Batch scoring, metrics, calibration and training."""
