"""Upstream models: loading them, their anatomy, and their conversion."""
