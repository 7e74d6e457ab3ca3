"""Turns other trainers' recipes into experiment files."""
