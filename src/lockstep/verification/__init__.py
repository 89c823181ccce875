"""Compares a model's results across layouts."""
