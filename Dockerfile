# A node, or with another command a gateway. See docs/operations.md.
FROM python:3.15-slim
RUN --mount=target=/source pip install --no-cache-dir '/source[gateway,tracing]'
RUN useradd --uid 10001 --create-home bucketline && install -d -o bucketline /cache
USER 10001
ENV BUCKETLINE_CACHE_DIR=/cache HF_HOME=/cache/hub
ENV BUCKETLINE_METRICS_HOST=0.0.0.0 BUCKETLINE_METRICS_PORT=9808
VOLUME /cache
CMD ["celery", "-A", "worker", "worker"]
