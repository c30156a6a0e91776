"""The search for the best model within a budget: strategies propose, and an evaluator measures."""
