"""Inputs as users bring them, turned into batches and splits."""
