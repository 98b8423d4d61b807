# Prometheus alert rules for ranklinkd. docs/guides/monitoring.md explains each.
# They expect a scrape job named "ranklink", which runs every 15 s.
groups:
  - name: ranklink
    rules:
      - alert: RanklinkDown
        expr: up{job="ranklink"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer, so no job can start on this node.
          action: See `systemctl status ranklinkd` and its log.

      - alert: RanklinkAbsent
        expr: absent(up{job="ranklink"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus has no daemon to scrape, so no other alert can fire.
          action: Check that the scrape job is named ranklink, or that the PodMonitor is selected.

      # Service discovery drops a pod that is gone, so its `up` never becomes 0.
      - alert: RanklinkVanished
        expr: >-
          group by (job, instance) (count_over_time(up{job="ranklink"}[1h]))
          unless on (job, instance) up
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A daemon that was scraped in the last hour is no longer a target.
          action: If the node still exists, find out why it has no ranklinkd pod or no scrape entry.

      # systemd or the kubelet restarts an unhealthy daemon within 30 s, so one scrape must do.
      - alert: RanklinkUnhealthy
        expr: min_over_time(ranklink_healthy[5m]) == 0
        labels: {severity: critical}
        annotations:
          summary: A part of the daemon has died.
          action: Its log's "unhealthy" line has the reason. Restart it if nothing has. Jobs keep running.

      - alert: RanklinkRestarting
        expr: changes(ranklink_process_start_time_seconds[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The daemon keeps restarting.
          action: Look in its log for the error before each start.

      # A link is down only while a job needs it, and a join gives up after 2 minutes.
      - alert: RanklinkLinkDown
        expr: ranklink_links{state="down"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A job needs a node that this daemon cannot link to.
          action: Find the node with `ranklink status`, then run `ranklink doctor --peer ADDR`.

      - alert: RanklinkJobStalled
        expr: ranklink_stalled_jobs > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A job has stopped moving.
          action: Read the culprits in this daemon's `job stalled` record, or run `ranklink why JOB`.

      - alert: RanklinkNodeLost
        expr: increase(ranklink_failures_total{kind="rank", cause="node_lost"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job lost ranks because their node stopped answering.
          action: The log's "node lost" or "link down" line names it. Check that host and its network.

      - alert: RanklinkRdmaPortDown
        expr: ranklink_rdma_ports{state="down"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An RDMA port is down, so channels take other NICs or TCP.
          action: Find it with `ranklink nics`, then check its cable and switch. Do not restart the daemon.

      - alert: RanklinkRdmaPortFailed
        expr: increase(ranklink_rdma_port_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: An RDMA port went down or vanished, even if it is back now.
          action: The log's "nic down" or "nic removed" line names it. See also the kernel's log.

      - alert: RanklinkEventLoopSlow
        expr: >-
          rate(ranklink_event_loop_lag_seconds_sum[5m])
          / rate(ranklink_event_loop_lag_seconds_count[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The daemon runs late, which slows set-up and the reports of failures.
          action: Give it more CPU, or find the job that floods it with `ranklink events`.

      # A user is refused at half of the limit, or at max_descriptors_per_user.
      - alert: RanklinkDescriptorsLow
        expr: ranklink_process_open_fds / clamp_max(ranklink_process_max_fds / 2, 65536) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon has used over 80% of the descriptors that one user may take by default.
          action: Raise LimitNOFILE in its unit, or max_descriptors_per_user and this rule's 65536.

      - alert: RanklinkRejectingConnections
        expr: rate(ranklink_rejected_connections_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The daemon turns away more than one connection a second.
          action: Go by the reason label. Look for a node with the wrong key, or a port scanner.

      - alert: RanklinkReloadFailed
        expr: ranklink_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon refused its new settings, and may not start with them.
          action: Run `ranklinkd --check --config FILE`, fix the file, and reload.
