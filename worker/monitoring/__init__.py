"""What a node shows Prometheus. The counters that jobs move are in `worker/node/metrics.py`."""
