# For `promtool test rules`. Each alert fires for the instance "bad", and not for "good".
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{instance="bad", job="ranklink"}
        values: 1 0x20
      - series: up{instance="good", job="ranklink"}
        values: 1 0 1x20
    alert_rule_test:
      - alertname: RanklinkDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, job: ranklink, severity: critical}
            exp_annotations:
              summary: The daemon does not answer, so no job can start on this node.
              action: See `systemctl status ranklinkd` and its log.

  - interval: 1m
    input_series:
      - series: up{instance="bad", job="ranklink"}
        values: 1 stale
      - series: up{instance="good", job="ranklink"}
        values: 1x10 stale
    alert_rule_test:
      - alertname: RanklinkVanished
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, job: ranklink, severity: warning}
            exp_annotations:
              summary: A daemon that was scraped in the last hour is no longer a target.
              action: If the node still exists, find out why it has no ranklinkd pod or no scrape entry.
      - alertname: RanklinkAbsent
        eval_time: 8m
      - alertname: RanklinkAbsent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: ranklink, severity: critical}
            exp_annotations:
              summary: Prometheus has no daemon to scrape, so no other alert can fire.
              action: Check that the scrape job is named ranklink, or that the PodMonitor is selected.

  - interval: 1m
    input_series:
      - series: ranklink_healthy{instance="bad"}
        values: 1 1 0 1x20
      - series: ranklink_healthy{instance="good"}
        values: 1x20
    alert_rule_test:
      - alertname: RanklinkUnhealthy
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: A part of the daemon has died.
              action: Its log's "unhealthy" line has the reason. Restart it if nothing has. Jobs keep running.

  - interval: 1m
    input_series:
      - series: ranklink_process_start_time_seconds{instance="bad"}
        values: 0+60x10
      - series: ranklink_process_start_time_seconds{instance="good"}
        values: 0 60x10
    alert_rule_test:
      - alertname: RanklinkRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The daemon keeps restarting.
              action: Look in its log for the error before each start.

  - interval: 1m
    input_series:
      - series: ranklink_links{instance="bad", state="down"}
        values: 1x20
      - series: ranklink_links{instance="good", state="down"}
        values: 1 1 0x20
    alert_rule_test:
      - alertname: RanklinkLinkDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, state: down, severity: warning}
            exp_annotations:
              summary: A job needs a node that this daemon cannot link to.
              action: Find the node with `ranklink status`, then run `ranklink doctor --peer ADDR`.

  - interval: 1m
    input_series:
      - series: ranklink_failures_total{instance="bad", kind="rank", cause="node_lost"}
        values: 0 0 8x10
      - series: ranklink_failures_total{instance="good", kind="rank", cause="node_lost"}
        values: 8x12
    alert_rule_test:
      - alertname: RanklinkNodeLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, kind: rank, cause: node_lost, severity: warning}
            exp_annotations:
              summary: A job lost ranks because their node stopped answering.
              action: The log's "node lost" or "link down" line names it. Check that host and its network.

  - interval: 1m
    input_series:
      - series: ranklink_event_loop_lag_seconds_sum{instance="bad"}
        values: 0+30x20
      - series: ranklink_event_loop_lag_seconds_sum{instance="good"}
        values: 0+1x20
      - series: ranklink_event_loop_lag_seconds_count{instance="bad"}
        values: 0+120x20
      - series: ranklink_event_loop_lag_seconds_count{instance="good"}
        values: 0+236x20
    alert_rule_test:
      - alertname: RanklinkEventLoopSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The daemon runs late, which slows set-up and the reports of failures.
              action: Give it more CPU, or find the job that floods it with `ranklink events`.

  - interval: 1m
    input_series:
      - series: ranklink_process_open_fds{instance="bad"}
        values: 900x20
      - series: ranklink_process_open_fds{instance="good"}
        values: 400x20
      - series: ranklink_process_max_fds{instance="bad"}
        values: 1024x20
      - series: ranklink_process_max_fds{instance="good"}
        values: 1024x20
    alert_rule_test:
      - alertname: RanklinkDescriptorsLow
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The daemon has used over 80% of the descriptors that one user may take by default.
              action: Raise LimitNOFILE in its unit, or max_descriptors_per_user and this rule's 65536.

  - interval: 1m
    input_series:
      - series: ranklink_rejected_connections_total{instance="bad", reason="probe"}
        values: 0+120x20
      - series: ranklink_rejected_connections_total{instance="good", reason="probe"}
        values: 0+6x20
    alert_rule_test:
      - alertname: RanklinkRejectingConnections
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, reason: probe, severity: warning}
            exp_annotations:
              summary: The daemon turns away more than one connection a second.
              action: Go by the reason label. Look for a node with the wrong key, or a port scanner.

  - interval: 1m
    input_series:
      - series: ranklink_last_reload_successful{instance="bad"}
        values: 1 0x20
      - series: ranklink_last_reload_successful{instance="good"}
        values: 1 0 1x20
    alert_rule_test:
      - alertname: RanklinkReloadFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The daemon refused its new settings, and may not start with them.
              action: Run `ranklinkd --check --config FILE`, fix the file, and reload.

  - interval: 1m
    input_series:
      - series: ranklink_rdma_ports{instance="bad", state="down"}
        values: 0 1x20
      - series: ranklink_rdma_ports{instance="good", state="down"}
        values: 0x3 1 0x20
      - series: ranklink_rdma_ports{instance="good", state="spare"}
        values: 1x20
    alert_rule_test:
      - alertname: RanklinkRdmaPortDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, state: down, severity: warning}
            exp_annotations:
              summary: An RDMA port is down, so channels take other NICs or TCP.
              action: Find it with `ranklink nics`, then check its cable and switch. Do not restart the daemon.

  - interval: 1m
    input_series:
      - series: ranklink_rdma_port_failures_total{instance="bad"}
        values: 0x12 1x8
      - series: ranklink_rdma_port_failures_total{instance="good"}
        values: 0 1x20
    alert_rule_test:
      - alertname: RanklinkRdmaPortFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: An RDMA port went down or vanished, even if it is back now.
              action: The log's "nic down" or "nic removed" line names it. See also the kernel's log.

  - interval: 1m
    input_series:
      - series: ranklink_stalled_jobs{instance="bad", cause="frozen"}
        values: 0 1x20
      - series: ranklink_stalled_jobs{instance="good", cause="not_calling"}
        values: 0 0 0 0 1 1 0x20
    alert_rule_test:
      - alertname: RanklinkJobStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, cause: frozen, severity: warning}
            exp_annotations:
              summary: A job has stopped moving.
              action: Read the culprits in this daemon's `job stalled` record, or run `ranklink why JOB`.
