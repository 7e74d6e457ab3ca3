"""Sampling and scoring with a trained model."""
