# For `promtool test rules`. Each case has series that must fire, and look-alikes that must not.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: the process
    interval: 1m
    input_series:
      - {series: 'gpuyard_ready{job="stuck"}', values: 0x10 stale}
      - {series: 'gpuyard_ready{job="starting"}', values: 0 0 1x8 stale}
    promql_expr_test:
      - expr: &firing sum without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="GpuyardNotReady", job="stuck"}', value: 1}]
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="GpuyardDown"}', value: 1}]

  - name: cycles and the audit log
    interval: 1m
    input_series:
      - &ready {series: gpuyard_ready, values: 1x120}
      - {series: 'gpuyard_shadow{job="slow"}', values: 0x30}
      - {series: 'gpuyard_cycle_seconds_bucket{job="slow", le="1"}', values: 0+5x30}
      - {series: 'gpuyard_cycle_seconds_bucket{job="slow", le="3"}', values: 0+10x30}
      - {series: 'gpuyard_cycle_seconds_bucket{job="slow", le="+Inf"}', values: 0+10x30}
      - {series: 'gpuyard_shadow{job="shadow"}', values: 1x30}
      - {series: 'gpuyard_cycle_seconds_bucket{job="shadow", le="3"}', values: 0+10x30}
      - {series: 'gpuyard_cycle_seconds_bucket{job="shadow", le="+Inf"}', values: 0+10x30}
      - {series: 'gpuyard_audit_backlog_lines{job="full"}', values: 1+1x30}
      - {series: 'gpuyard_audit_backlog_lines{job="busy"}', values: 9x6 4x6 8x6 2x6 5x6}
      - {series: 'gpuyard_audit_lost_lines_total{job="full"}', values: 0x20 5x10}
      - {series: 'gpuyard_audit_lost_lines_total{job="busy"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuyardSlowCycles", job="slow"}', value: 1}
          - {labels: '{alertname="GpuyardAuditLogStuck", job="full"}', value: 1}
          - {labels: '{alertname="GpuyardAuditLinesLost", job="full"}', value: 1}

  - name: queues
    interval: 1m
    input_series:
      - *ready
      - {series: 'gpuyard_queue_guaranteed_gpus{queue="owed"}', values: 16x60}
      - {series: 'gpuyard_queue_allocated_gpus{queue="owed"}', values: 8x60}
      - {series: 'gpuyard_queue_waiting_gpus{queue="owed"}', values: 8x60}
      - {series: 'gpuyard_queue_guaranteed_gpus{queue="borrows"}', values: 16x60}
      - {series: 'gpuyard_queue_allocated_gpus{queue="borrows"}', values: 8x60}
      - {series: 'gpuyard_queue_waiting_gpus{queue="borrows"}', values: 32x60}
      - {series: 'gpuyard_queue_guaranteed_gpus{queue="idle"}', values: 16x60}
      - {series: 'gpuyard_queue_allocated_gpus{queue="idle"}', values: 0x60}
      - {series: 'gpuyard_queue_waiting_gpus{queue="idle"}', values: 0x60}
      - {series: 'gpuyard_queue_longest_wait_seconds{queue="borrows"}', values: 90000+60x60}
      - {series: 'gpuyard_queue_longest_wait_seconds{queue="owed"}', values: 0+60x60}
      - {series: gpuyard_gpus, values: 200x60}
      - {series: 'gpuyard_evictions_total{cause="FairShare"}', values: 0+2x60}
      - {series: 'gpuyard_evictions_total{cause="Reclaimed"}', values: 0x30 30x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GpuQueueKeptFromGuarantee", queue="owed"}', value: 1}
          - {labels: '{alertname="GpuQueueLongWait", queue="borrows"}', value: 1}
          - {labels: '{alertname="GpuyardManyEvictions", cause="FairShare"}', value: 1}

  - name: services, pools and nodes
    interval: 1m
    input_series:
      - *ready
      - {series: 'gpuyard_service_desired_replicas{service="short"}', values: 4x40}
      - {series: 'gpuyard_service_ready_replicas{service="short"}', values: 2x40}
      - {series: 'gpuyard_service_desired_replicas{service="growing"}', values: 2x30 4x10}
      - {series: 'gpuyard_service_ready_replicas{service="growing"}', values: 2x40}
      - {series: 'gpuyard_service_latency_seconds{service="short", measure="ttft"}', values: 2x40}
      - {series: 'gpuyard_service_latency_target_seconds{service="short", measure="ttft"}', values: 1x40}
      - {series: 'gpuyard_service_latency_seconds{service="short", measure="itl"}', values: 1x40}
      - {series: 'gpuyard_service_latency_target_seconds{service="short", measure="itl"}', values: 2x40}
      - {series: 'gpuyard_pool_failing_groups{pool="dry"}', values: 1x40}
      - {series: 'gpuyard_pool_failing_groups{pool="recovered"}', values: 1x10 0x30}
      - {series: gpuyard_quarantined_nodes, values: 0x10 2x30}
      - {series: gpuyard_faulty_nodes_in_service, values: 0x30 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="InferenceServiceShort", service="short"}', value: 1}
          - {labels: '{alertname="InferenceServiceSlow", service="short", measure="ttft"}', value: 1}
          - {labels: '{alertname="GpuPoolCannotOrder", pool="dry"}', value: 1}
          - {labels: '{alertname="GpuNodesQuarantined"}', value: 1}
          - {labels: '{alertname="FaultyGpuNodesInService"}', value: 1}

  - name: an XID is news once
    interval: 1m
    input_series:
      - *ready
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="new", Hostname="a"}', values: 60x90}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="new", Hostname="a", err_code="0"}', values: 0x39 stale}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="new", Hostname="a", err_code="79"}', values: _x40 79x50}
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="first", hostname="b"}', values: 60x90}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="first", hostname="b"}', values: _x40 74x50}
      # An old code, whose series starts anew with the next pod.
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="old", Hostname="a"}', values: 60x90}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="old", Hostname="a", pod="p"}', values: 48x39 stale}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="old", Hostname="a", pod="q"}', values: _x40 48x50}
      # An application's own fault.
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="app", Hostname="a"}', values: 60x90}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="app", Hostname="a"}', values: 0x39 31x50}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="GpuFatalXid", UUID="new", Hostname="a", xid="79"}', value: 1}
          - {labels: '{alertname="GpuNvlinkXid", UUID="first", hostname="b", xid="74"}', value: 1}
      - {expr: *firing, eval_time: 80m, exp_samples: []}
    alert_rule_test:
      - alertname: GpuFatalXid
        eval_time: 45m
        exp_alerts:
          - exp_labels: {UUID: new, Hostname: a, xid: "79", severity: critical}
            exp_annotations:
              summary: new reported XID 79. Drain its node, and reset the GPU or reboot.
              description: A GPU shows an XID that means it is lost, which it did not show 30 min before.

  - name: memory, heat and lost GPUs
    interval: 1m
    input_series:
      - *ready
      - {series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{UUID="failed"}', values: 1x70}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{UUID="blank"}', values: 2147483634x70}
      - {series: 'DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS{UUID="worse"}', values: 1x60 2x10}
      - {series: 'DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS{UUID="steady"}', values: 3x70}
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="hot", Hostname="a"}', values: 91x70}
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="blank", Hostname="a"}', values: 2147483634x70}
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="lost", Hostname="a"}', values: 60x55 stale}
      - {series: 'DCGM_FI_DEV_GPU_TEMP{UUID="given-back", Hostname="b"}', values: 60x55 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="GpuRowRemapFailed", UUID="failed"}', value: 1}
          - {labels: '{alertname="GpuUncorrectableMemory", UUID="worse"}', value: 1}
          - {labels: '{alertname="GpuHot", UUID="hot", Hostname="a"}', value: 1}
          - {labels: '{alertname="GpuVanished", UUID="lost", Hostname="a"}', value: 1}
