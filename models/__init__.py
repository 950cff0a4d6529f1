"""Checkpoints, encoding, graphs, runtimes and the sampler. Knows no Celery or Redis."""
