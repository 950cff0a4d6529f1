# For `promtool test rules`: which alerts fire after twenty minutes of each state.
rule_files: [../../deploy/alerts.yml]
tests:
  - name: a busy node, beside another app's queue and a dead exporter
    interval: 1m
    input_series:
      - {series: 'bucketline_ready{job="nodes", instance="a"}', values: 1+0x20}
      - {series: 'bucketline_healthy{job="nodes", instance="a"}', values: 1+0x20}
      - {series: 'bucketline_redis_up{job="nodes", instance="a"}', values: 1+0x20}
      - {series: 'bucketline_dead_letters{job="nodes", instance="a"}', values: 0+0x20}
      - {series: 'bucketline_queue_depth{job="nodes", instance="a", queue="bucketline"}', values: 9000+0x20}
      - {series: 'bucketline_queue_nodes{job="nodes", instance="a", queue="bucketline"}', values: 1+0x20}
      - {series: 'bucketline_queue_oldest_seconds{job="nodes", instance="a", queue="bucketline"}', values: 20+0x20}
      - {series: 'bucketline_queue_depth{job="nodes", instance="a", queue="celery"}', values: 5+0x20}
      - {series: 'bucketline_queue_nodes{job="nodes", instance="a", queue="celery"}', values: 0+0x20}
      - {series: 'bucketline_queue_oldest_seconds{job="nodes", instance="a", queue="celery"}', values: 900+0x20}
      - {series: 'bucketline_model_state{job="nodes", instance="a", state="failed"}', values: 0+0x20}
      - {series: 'bucketline_jobs_total{job="nodes", instance="a", outcome="InvalidJob"}', values: 0+60x20}
      - {series: 'up{job="other", instance="b"}', values: 0+0x20}
    promql_expr_test:
      - expr: count(ALERTS) or vector(0)
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 0}]
  - name: the only node dies
    interval: 1m
    input_series:
      - {series: 'bucketline_ready{job="nodes", instance="a"}', values: 1+0x5}
      - {series: 'up{job="nodes", instance="a"}', values: 1+0x5 0+0x15}
    promql_expr_test:
      - expr: count(ALERTS) or vector(0)
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 2}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BucketlineNoNodes"}', value: 1}
          - {labels: '{alertname="BucketlineNodeDown"}', value: 1}
  - name: a sick node
    interval: 1m
    input_series:
      - {series: 'bucketline_ready{job="nodes", instance="a"}', values: 0+0x20}
      - {series: 'bucketline_healthy{job="nodes", instance="a"}', values: 0+0x20}
      - {series: 'bucketline_redis_up{job="nodes", instance="a"}', values: 0+0x20}
      - {series: 'bucketline_model_state{job="nodes", instance="a", state="failed"}', values: 1+0x20}
      - {series: 'bucketline_model_restarts_total{job="nodes", instance="a"}', values: 0+1x20}
      - {series: 'bucketline_jobs_total{job="nodes", instance="a", outcome="success"}', values: 0+60x20}
      - {series: 'bucketline_jobs_total{job="nodes", instance="a", outcome="InferenceFailed"}', values: 0+2x20}
    promql_expr_test:
      - expr: count(ALERTS) or vector(0)
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 6}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BucketlineNodeNotReady"}', value: 1}
          - {labels: '{alertname="BucketlineNodeStuck"}', value: 1}
          - {labels: '{alertname="BucketlineRedisDown"}', value: 1}
          - {labels: '{alertname="BucketlineModelFailed"}', value: 1}
          - {labels: '{alertname="BucketlineModelRestarting"}', value: 1}
          - {labels: '{alertname="BucketlineJobsFailing"}', value: 1}
  - name: neglected queues
    interval: 1m
    input_series:
      - {series: 'bucketline_ready{job="nodes", instance="a"}', values: 1+0x20}
      - {series: 'bucketline_dead_letters{job="nodes", instance="a"}', values: 1+0x20}
      - {series: 'bucketline_queue_nodes{job="nodes", instance="a", queue="bucketline"}', values: 1+0x20}
      - {series: 'bucketline_queue_oldest_seconds{job="nodes", instance="a", queue="bucketline"}', values: 0+60x20}
      - {series: 'bucketline_queue_depth{job="nodes", instance="a", queue="bulk"}', values: 1+0x20}
      - {series: 'bucketline_queue_nodes{job="nodes", instance="a", queue="bulk"}', values: 0+0x20}
    promql_expr_test:
      - expr: count(ALERTS) or vector(0)
        eval_time: 20m
        exp_samples: [{labels: '{}', value: 3}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BucketlineDeadLetters"}', value: 1}
          - {labels: '{alertname="BucketlineQueueOld"}', value: 1}
          - {labels: '{alertname="BucketlineQueueUnserved"}', value: 1}
