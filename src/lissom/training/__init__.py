"""The one training loop, with its losses, teacher cache, checkpoints and processes."""
