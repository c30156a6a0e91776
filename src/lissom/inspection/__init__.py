"""One run of `inspect`: statistics streamed over each data set, as tables and as sentences."""
