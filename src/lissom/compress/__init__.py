"""The levers, each a model in and a model out, and the search over them."""
