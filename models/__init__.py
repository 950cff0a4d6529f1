"""Checkpoints, encoding, graphs and runtimes. Knows no Celery or Redis."""
