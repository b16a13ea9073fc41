"""Computes tensors for difftest with the modules of a transformers model. It judges nothing."""
