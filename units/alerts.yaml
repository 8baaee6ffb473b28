# Example Prometheus alert rules. They expect the scrape job to be called numasteer.
groups:
  - name: numasteer
    rules:
      - alert: NumasteerDown
        expr: up{job="numasteer"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: numasteer does not answer on {{ $labels.instance }}; PostgreSQL runs unsteered.
      - alert: NumasteerEngineFailed
        expr: max_over_time(numasteer_engine_state{state="failed"}[2m]) == 1 and ignoring (state) numasteer_engine_state{state="running"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The engine on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} has failed; numasteerctl status says why.
      - alert: NumasteerEngineRestarting
        expr: increase(numasteer_engine_restarts_total[30m]) > 2
        labels: {severity: critical}
        annotations:
          summary: PostgreSQL on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} keeps dying.
      - alert: NumasteerRemoteShareHigh
        expr: numasteer_remote_ratio - numasteer_remote_floor_ratio > 0.2 and numasteer_paused == 0 and ignoring (shape) numasteer_placement_shape{shape="unmanaged"} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The remote share on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} stays well above what is reachable.
      - alert: NumasteerPoolStarved
        expr: numasteer_pool_waiting_cpus > numasteer_pool_cpus / 2 and ignoring (node, cache, cluster) min without (node) (numasteer_node_busy_ratio) < 0.5 and ignoring (node, cache) numasteer_placement_pinning == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backends wait on node {{ $labels.node }} of {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} while another node idles.
      - alert: NumasteerPolicyRefused
        expr: numasteer_policy_load_failed == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The policy files on {{ $labels.instance }} were refused; the daemon may not survive a restart.
      - alert: NumasteerHostNotTuned
        expr: numasteer_host_drifted_settings > 0 or numasteer_host_state{state="failed"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Host settings on {{ $labels.instance }} differ from the policy.
      - alert: NumasteerPoolerDown
        expr: numasteer_pooler_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The pooler of node {{ $labels.node }} on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} is down.
      - alert: NumasteerPoolerClosed
        expr: numasteer_pooler_accepting == 0 and numasteer_pooler_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The pooler of node {{ $labels.node }} on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} lets no new client in; numasteerctl status says why.
      - alert: NumasteerClusterStopped
        expr: numasteer_engine_state{state="stopped"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: PostgreSQL on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} is stopped.
      - alert: NumasteerStandbyUnused
        expr: numasteer_standby_takes_readers == 0 and numasteer_paused == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The standby on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} takes no readers; numasteerctl status says why.
      - alert: NumasteerStandbyLagging
        expr: numasteer_standby_lag_seconds > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The standby on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} is over 30 seconds behind its primary.
      # It also fires under `weights: off`.
      - alert: NumasteerClassesNotInForce
        expr: numasteer_classes_in_force == 0 and numasteer_paused == 0 and ignoring (state) numasteer_engine_state{state="running"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The classes on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} do not have their weights; numasteerctl status says why.
      - alert: NumasteerClassStarved
        expr: rate(numasteer_class_cpu_wait_seconds_total[5m]) > clamp_min(rate(numasteer_class_cpu_seconds_total[5m]), 0.5) and numasteer_class_weight == ignoring (class) group_left max without (class) (numasteer_class_weight)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The heaviest class, {{ $labels.class }}, on {{ $labels.instance }}{{ with $labels.cluster }} ({{ . }}){{ end }} waits for a CPU longer than it runs.
