# promtool test rules dashboards/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a hang fires while it lasts
    interval: 1m
    input_series:
      - {series: 'recorders_updated_timestamp_seconds{run="r",role="trainer",rank="1",host="a"}', values: 0+60x20}
      - {series: 'recorders_stalled{run="r",role="trainer",rank="1",host="a"}', values: 0x4 1x4 0x10}
      - {series: 'recorders_heartbeat{run="r",role="trainer",rank="1",host="a"}', values: 1x4 0x4 1x10}
      - {series: 'recorders_since_step_seconds{run="r",role="trainer",rank="1",host="a"}', values: 1x4 60+60x4 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: TrainingHang}
      - eval_time: 7m
        alertname: TrainingHang
        exp_alerts:
          - exp_labels: {severity: critical, run: r, role: trainer, rank: "1", host: a}
            exp_annotations:
              summary: "r hangs: trainer rank 1 on a"
              description: "No step for 3m 0s. `recorders report` names the rank that the others wait for."
      - {eval_time: 9m, alertname: TrainingHeartbeatLost}
      - {eval_time: 11m, alertname: TrainingHang}

  - name: a scraped process dies, and its rank comes back on another host
    interval: 1m
    input_series:
      - {series: 'recorders_updated_timestamp_seconds{run="r",role="trainer",rank="1",host="a"}', values: 0+60x5 stale}
      - {series: 'recorders_stalled{run="r",role="trainer",rank="1",host="a"}', values: 0x5 stale}
      - {series: 'recorders_heartbeat{run="r",role="trainer",rank="1",host="a"}', values: 1x5 stale}
      - {series: 'recorders_updated_timestamp_seconds{run="r",role="trainer",rank="1",host="b"}', values: _x15 900+60x10}
      - {series: 'recorders_stalled{run="r",role="trainer",rank="1",host="b"}', values: _x15 0x10}
      - {series: 'recorders_heartbeat{run="r",role="trainer",rank="1",host="b"}', values: _x15 1x10}
    alert_rule_test:
      - {eval_time: 7m, alertname: TrainingHeartbeatLost}
      - eval_time: 12m
        alertname: TrainingHeartbeatLost
        exp_alerts: &silent
          - exp_labels: {severity: critical, run: r, role: trainer, rank: "1", host: a}
            exp_annotations:
              summary: "r went silent: trainer rank 1 on a"
              description: "Nothing for 7m 0s from a process that was running. It was killed or frozen, or cannot be reached."
      - {eval_time: 16m, alertname: TrainingHeartbeatLost}

  - name: a process is killed in a hang, and its textfile stays
    interval: 1m
    input_series:
      - {series: 'recorders_updated_timestamp_seconds{run="r",role="trainer",rank="1",host="a"}', values: 0+60x4 300x80}
      - {series: 'recorders_stalled{run="r",role="trainer",rank="1",host="a"}', values: 1x85}
      - {series: 'recorders_heartbeat{run="r",role="trainer",rank="1",host="a"}', values: 0x85}
      - {series: 'recorders_since_step_seconds{run="r",role="trainer",rank="1",host="a"}', values: 100x85}
    alert_rule_test:
      - {eval_time: 12m, alertname: TrainingHang}
      - {eval_time: 12m, alertname: TrainingHeartbeatLost, exp_alerts: *silent}
      - {eval_time: 70m, alertname: TrainingHeartbeatLost}

  - name: a run that has ended raises nothing, whatever its goodput was
    interval: 1m
    input_series:
      - {series: 'recorders_updated_timestamp_seconds{run="r",role="trainer",rank="0",host="a"}', values: 0+60x4 300x30}
      - {series: 'recorders_stalled{run="r",role="trainer",rank="0",host="a"}', values: 0x35}
      - {series: 'recorders_heartbeat{run="r",role="trainer",rank="0",host="a"}', values: 1x4 0x30}
      - {series: 'recorders_elapsed_seconds{run="r",role="trainer",rank="0",host="a"}', values: 9000x35}
      - {series: 'recorders_window_goodput_ratio{run="r",role="trainer",rank="0",host="a",window="3600"}', values: 0.1x35}
    alert_rule_test:
      - {eval_time: 30m, alertname: TrainingHang}
      - {eval_time: 30m, alertname: TrainingHeartbeatLost}
      - {eval_time: 30m, alertname: TrainingGoodputLow}

  - name: low goodput fires after the first hour, until it recovers
    interval: 1m
    input_series:
      - {series: 'recorders_updated_timestamp_seconds{run="r",role="trainer",rank="0",host="a"}', values: 0+60x100}
      - {series: 'recorders_stalled{run="r",role="trainer",rank="0",host="a"}', values: 0x100}
      - {series: 'recorders_heartbeat{run="r",role="trainer",rank="0",host="a"}', values: 1x100}
      - {series: 'recorders_elapsed_seconds{run="r",role="trainer",rank="0",host="a"}', values: 0+60x100}
      - {series: 'recorders_window_goodput_ratio{run="r",role="trainer",rank="0",host="a",window="3600"}', values: 0.5x89 0.9x10}
      - {series: 'recorders_window_goodput_ratio{run="r",role="trainer",rank="0",host="a",window="86400"}', values: 0.5x100}
    alert_rule_test:
      - {eval_time: 50m, alertname: TrainingGoodputLow}
      - eval_time: 80m
        alertname: TrainingGoodputLow
        exp_alerts:
          - exp_labels: {severity: warning, run: r, role: trainer, rank: "0", host: a, window: "3600"}
            exp_annotations:
              summary: r has low goodput
              description: "Only 50% of the last hour was training. `recorders report` shows where the rest went."
      - {eval_time: 95m, alertname: TrainingGoodputLow}

  - name: a dead job fires, and one that completed, was cancelled or restarted does not
    interval: 1m
    input_series:
      - {series: 'recorders_updated_timestamp_seconds{run="watched",role="trainer",rank="0",host="a"}', values: 0+60x90}
      - {series: 'recorders_outcome{run="watched",role="trainer",rank="0",host="a",outcome="killed"}', values: 0x4 1x85}
      - {series: 'recorders_updated_timestamp_seconds{run="scraped",role="trainer",rank="0",host="a"}', values: 0+60x5 stale}
      - {series: 'recorders_outcome{run="scraped",role="trainer",rank="0",host="a",outcome="failed"}', values: 0x4 1 stale}
      - {series: 'recorders_updated_timestamp_seconds{run="done",role="trainer",rank="0",host="a"}', values: 0+60x90}
      - {series: 'recorders_outcome{run="done",role="trainer",rank="0",host="a",outcome="completed"}', values: 1x90}
      - {series: 'recorders_outcome{run="done",role="trainer",rank="0",host="a",outcome="failed"}', values: 0x90}
      - {series: 'recorders_updated_timestamp_seconds{run="cancelled",role="trainer",rank="0",host="a"}', values: 0+60x90}
      - {series: 'recorders_outcome{run="cancelled",role="trainer",rank="0",host="a",outcome="terminated"}', values: 1x90}
      - {series: 'recorders_updated_timestamp_seconds{run="moved",role="trainer",rank="0",host="a"}', values: 0+60x4 300x85}
      - {series: 'recorders_outcome{run="moved",role="trainer",rank="0",host="a",outcome="failed"}', values: 0x4 1x85}
      - {series: 'recorders_updated_timestamp_seconds{run="moved",role="trainer",rank="0",host="b"}', values: _x7 420+60x83}
    alert_rule_test:
      - {eval_time: 7m, alertname: TrainingJobDied}
      - eval_time: 9m
        alertname: TrainingJobDied
        exp_alerts:
          - &killed
            exp_labels: {severity: critical, run: watched, role: trainer, rank: "0", host: a, outcome: killed}
            exp_annotations:
              summary: "watched is dead: its last attempt's outcome is killed"
              description: &restart "It has not restarted. `recorders report` gives the cause and the host."
          - exp_labels: {severity: critical, run: scraped, role: trainer, rank: "0", host: a, outcome: failed}
            exp_annotations:
              summary: "scraped is dead: its last attempt's outcome is failed"
              description: *restart
      - {eval_time: 80m, alertname: TrainingJobDied, exp_alerts: [*killed]}
