"""The search for causal language models, which stay stock checkpoints."""
