"""Benchmarks of the transformers reference, on tiny models of every architecture."""
