"""One run of `distill`: any teacher into any student."""
