"""All that touches Celery: the app, its messages, canvas, remote control and events."""
