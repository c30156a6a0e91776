"""Small models that learn to answer as the original does, from the original's own tensors."""
