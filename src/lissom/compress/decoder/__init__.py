"""Pruning and distillation of causal language models."""
