"""A job's life on a node: intake, the stations, the outbox, trials and the model process."""
