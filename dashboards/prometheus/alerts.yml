# Alerts on the metrics of the `prometheus` recorder. List this file under `rule_files`.
# They hold for scraping, for textfiles and for a Pushgateway. The last two go on serving a dead
# process's numbers, so every alert looks at `recorders_updated_timestamp_seconds`.
# The 180 seconds must be well above `interval_seconds` plus the scrape interval.
groups:
  - name: recorders
    rules:
      - alert: TrainingHang
        # A step or phase has already passed its stall limit when `recorders_stalled` turns 1.
        expr: |
          recorders_since_step_seconds
          and recorders_stalled == 1
          and time() - recorders_updated_timestamp_seconds < 180
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} hangs: {{ $labels.role }} rank {{ $labels.rank }} on {{ $labels.host }}"
          description: "No step for {{ $value | humanizeDuration }}. `recorders report` names the rank that the others wait for."

      - alert: TrainingHeartbeatLost
        # Only a rank's newest process counts, so a restart on another host ends the alert.
        # A process that ended in order left both `heartbeat` and `stalled` at 0.
        expr: |
          time() - topk by (run, role, rank) (1, last_over_time(recorders_updated_timestamp_seconds[1h]))
            > 180 < 3600
          and last_over_time(recorders_heartbeat[1h]) + last_over_time(recorders_stalled[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} went silent: {{ $labels.role }} rank {{ $labels.rank }} on {{ $labels.host }}"
          description: "Nothing for {{ $value | humanizeDuration }} from a process that was running. It was killed or frozen, or cannot be reached."

      - alert: TrainingJobDied
        # A leader reports its own failure, and `recorders watch` also one that was killed.
        # The wait leaves time for an automatic restart, which ends the alert from any host.
        expr: |
          last_over_time(recorders_outcome{outcome=~"failed|killed"}[1h]) == 1
          and on (run, role, rank, host)
            time() - topk by (run, role, rank) (1, last_over_time(recorders_updated_timestamp_seconds[1h]))
              < 3600
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} is dead: its last attempt's outcome is {{ $labels.outcome }}"
          description: "It has not restarted. `recorders report` gives the cause and the host."

      - alert: TrainingGoodputLow
        # A run's first hour is left out: starting up weighs too much in it.
        expr: |
          recorders_window_goodput_ratio{window="3600"} < 0.8
          and ignoring (window) (
            recorders_elapsed_seconds > 3600
            and recorders_heartbeat + recorders_stalled > 0
            and time() - recorders_updated_timestamp_seconds < 180
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has low goodput"
          description: "Only {{ $value | humanizePercentage }} of the last hour was training. `recorders report` shows where the rest went."
