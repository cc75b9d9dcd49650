"""Batching and example conversion."""
