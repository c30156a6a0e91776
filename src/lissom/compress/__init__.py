"""The methods that make a model cheaper. Each is a model in and a model out, and none reads a clock."""
