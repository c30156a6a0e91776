"""Each measure of quality, and its interval. N is the inputs, and scores are in points."""
