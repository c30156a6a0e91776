"""Gates, by which each input skips the tokens, heads and sublayers that it does not need."""
