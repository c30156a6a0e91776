"""Streaming statistics of what a model uses, gathered through its anatomy."""
