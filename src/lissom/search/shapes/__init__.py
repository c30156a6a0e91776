"""The shapes that an encoder can be pruned to, and what each is expected to cost."""
