# Prometheus alert rules. docs/monitoring.md says what to do about each.
# Every node reports the fleet's queues, so those rules take the largest value in a scrape job.
groups:
  - name: bucketline
    rules:
      - alert: BucketlineNoNodes
        expr: absent(bucketline_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No node is being scraped, so nothing reports on the queues.

      - alert: BucketlineNodeDown
        expr: up == 0 and on (job, instance) last_over_time(bucketline_ready[1d])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: BucketlineNodeStuck
        expr: bucketline_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has work and makes no progress."

      - alert: BucketlineNodeNotReady
        expr: bucketline_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /ready says why."

      - alert: BucketlineRedisDown
        expr: max by (job) (bucketline_redis_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No node can read Redis.

      - alert: BucketlineQueueUnserved
        expr: >-
          max by (job, queue) (bucketline_queue_depth{queue!="celery"}) > 0
          and max by (job, queue) (bucketline_queue_nodes) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} has jobs, and no node listens on it."

      - alert: BucketlineQueueOld
        expr: >-
          max by (job, queue) (bucketline_queue_oldest_seconds) > 300
          and max by (job, queue) (bucketline_queue_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job has waited on {{ $labels.queue }} for {{ $value | humanizeDuration }}."

      - alert: BucketlineDeadLetters
        expr: max by (job) (bucketline_dead_letters) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Dead letters: {{ $value }}. See `bucketline dead list`."

      - alert: BucketlineModelFailed
        expr: bucketline_model_state{state="failed"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load the {{ $labels.family }} {{ $labels.model }}."

      - alert: BucketlineModelRestarting
        expr: increase(bucketline_model_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.family }} {{ $labels.model }} keeps failing on {{ $labels.instance }}."

      - alert: BucketlineJobsFailing
        expr: >-
          sum by (job) (rate(bucketline_jobs_total{outcome=~"InferenceFailed|ModelUnavailable"}[5m]))
          / sum by (job) (rate(bucketline_jobs_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of jobs fail through no fault of their own."
