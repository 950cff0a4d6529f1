"""The HTTP gateway: each request becomes jobs on the queue. It keeps nothing between requests."""
