"""Averages of the weights, and using them for a while."""
