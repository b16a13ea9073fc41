"""Bugs from public reports, re-created on tiny models, and chosen blind to what difftest names."""
