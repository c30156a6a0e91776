"""Saving, loading, exporting, running and timing models."""
