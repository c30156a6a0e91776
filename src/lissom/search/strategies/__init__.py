"""The sources of candidate models."""
