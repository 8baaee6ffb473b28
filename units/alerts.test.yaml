# For `promtool test rules`. Each case has series that must fire its alert, and others that must not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="db",job="numasteer"}', values: 0+0x45}
      - {series: 'up{instance="calm",job="numasteer"}', values: 1+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerDown}
      - eval_time: 40m
        alertname: NumasteerDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, job: numasteer}
            exp_annotations: {summary: "numasteer does not answer on db; PostgreSQL runs unsteered."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_engine_state{instance="db",cluster="main",state="failed"}', values: 1+0x45}
      - {series: 'numasteer_engine_state{instance="db",cluster="main",state="running"}', values: 0+0x45}
      - {series: 'numasteer_engine_state{instance="db",cluster="fine",state="failed"}', values: 0+0x45}
      - {series: 'numasteer_engine_state{instance="db",cluster="fine",state="running"}', values: 1+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerEngineFailed}
      - eval_time: 40m
        alertname: NumasteerEngineFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: db, cluster: main, state: failed}
            exp_annotations: {summary: "The engine on db (main) has failed; numasteerctl status says why."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_engine_restarts_total{instance="db"}', values: 0+1x45}
      - {series: 'numasteer_engine_restarts_total{instance="calm"}', values: 7+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerEngineRestarting}
      - eval_time: 40m
        alertname: NumasteerEngineRestarting
        exp_alerts:
          - exp_labels: {severity: critical, instance: db}
            exp_annotations: {summary: "PostgreSQL on db keeps dying."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_remote_ratio{instance="db",cluster="main"}', values: 0.5+0x45}
      - {series: 'numasteer_remote_floor_ratio{instance="db",cluster="main"}', values: 0.1+0x45}
      - {series: 'numasteer_paused{instance="db",cluster="main"}', values: 0+0x45}
      - {series: 'numasteer_placement_shape{instance="db",cluster="main",shape="unmanaged"}', values: 0+0x45}
      - {series: 'numasteer_remote_ratio{instance="db",cluster="fine"}', values: 0.5+0x45}
      - {series: 'numasteer_remote_floor_ratio{instance="db",cluster="fine"}', values: 0.45+0x45}
      - {series: 'numasteer_paused{instance="db",cluster="fine"}', values: 0+0x45}
      - {series: 'numasteer_placement_shape{instance="db",cluster="fine",shape="unmanaged"}', values: 0+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerRemoteShareHigh}
      - eval_time: 40m
        alertname: NumasteerRemoteShareHigh
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, cluster: main}
            exp_annotations: {summary: "The remote share on db (main) stays well above what is reachable."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_pool_waiting_cpus{instance="db",cluster="main",node="0",cache="0"}', values: 6+0x45}
      - {series: 'numasteer_pool_cpus{instance="db",cluster="main",node="0",cache="0"}', values: 8+0x45}
      - {series: 'numasteer_pool_waiting_cpus{instance="db",cluster="main",node="0",cache="1"}', values: 1+0x45}
      - {series: 'numasteer_pool_cpus{instance="db",cluster="main",node="0",cache="1"}', values: 8+0x45}
      - {series: 'numasteer_placement_pinning{instance="db",cluster="main"}', values: 1+0x45}
      - {series: 'numasteer_node_busy_ratio{instance="db",node="0"}', values: 1+0x45}
      - {series: 'numasteer_node_busy_ratio{instance="db",node="1"}', values: 0.1+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerPoolStarved}
      - eval_time: 40m
        alertname: NumasteerPoolStarved
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, cluster: main, node: 0, cache: 0}
            exp_annotations: {summary: "Backends wait on node 0 of db (main) while another node idles."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_policy_load_failed{instance="db"}', values: 1+0x45}
      - {series: 'numasteer_policy_load_failed{instance="calm"}', values: 0+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerPolicyRefused}
      - eval_time: 40m
        alertname: NumasteerPolicyRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: db}
            exp_annotations: {summary: "The policy files on db were refused; the daemon may not survive a restart."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_host_drifted_settings{instance="db"}', values: 2+0x45}
      - {series: 'numasteer_host_drifted_settings{instance="calm"}', values: 0+0x45}
      - {series: 'numasteer_host_state{instance="calm",state="failed"}', values: 0+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerHostNotTuned}
      - eval_time: 40m
        alertname: NumasteerHostNotTuned
        exp_alerts:
          - exp_labels: {severity: warning, instance: db}
            exp_annotations: {summary: "Host settings on db differ from the policy."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_pooler_up{instance="db",node="0"}', values: 0+0x45}
      - {series: 'numasteer_pooler_up{instance="db",node="1"}', values: 1+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerPoolerDown}
      - eval_time: 40m
        alertname: NumasteerPoolerDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: db, node: 0}
            exp_annotations: {summary: "The pooler of node 0 on db is down."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_pooler_up{instance="db",node="0"}', values: 1+0x45}
      - {series: 'numasteer_pooler_accepting{instance="db",node="0"}', values: 0+0x45}
      - {series: 'numasteer_pooler_up{instance="db",node="1"}', values: 0+0x45}
      - {series: 'numasteer_pooler_accepting{instance="db",node="1"}', values: 0+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerPoolerClosed}
      - eval_time: 40m
        alertname: NumasteerPoolerClosed
        exp_alerts:
          - exp_labels: {severity: critical, instance: db, node: 0}
            exp_annotations: {summary: "The pooler of node 0 on db lets no new client in; numasteerctl status says why."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_engine_state{instance="db",cluster="main",state="stopped"}', values: 1+0x45}
      - {series: 'numasteer_engine_state{instance="db",cluster="fine",state="stopped"}', values: 0+0x30 1+0x10}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerClusterStopped}
      - eval_time: 40m
        alertname: NumasteerClusterStopped
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, cluster: main, state: stopped}
            exp_annotations: {summary: "PostgreSQL on db (main) is stopped."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_standby_takes_readers{instance="db",cluster="reads"}', values: 0+0x45}
      - {series: 'numasteer_paused{instance="db",cluster="reads"}', values: 0+0x45}
      - {series: 'numasteer_standby_takes_readers{instance="db",cluster="fine"}', values: 0+0x45}
      - {series: 'numasteer_paused{instance="db",cluster="fine"}', values: 1+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerStandbyUnused}
      - eval_time: 40m
        alertname: NumasteerStandbyUnused
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, cluster: reads}
            exp_annotations: {summary: "The standby on db (reads) takes no readers; numasteerctl status says why."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_standby_lag_seconds{instance="db",cluster="reads"}', values: 0+10x45}
      - {series: 'numasteer_standby_lag_seconds{instance="db",cluster="fine"}', values: 2+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerStandbyLagging}
      - eval_time: 40m
        alertname: NumasteerStandbyLagging
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, cluster: reads}
            exp_annotations: {summary: "The standby on db (reads) is over 30 seconds behind its primary."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_classes_in_force{instance="db",cluster="main"}', values: 0+0x45}
      - {series: 'numasteer_paused{instance="db",cluster="main"}', values: 0+0x45}
      - {series: 'numasteer_engine_state{instance="db",cluster="main",state="running"}', values: 1+0x45}
      - {series: 'numasteer_classes_in_force{instance="db",cluster="fine"}', values: 0+0x45}
      - {series: 'numasteer_paused{instance="db",cluster="fine"}', values: 0+0x45}
      - {series: 'numasteer_engine_state{instance="db",cluster="fine",state="running"}', values: 0+0x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerClassesNotInForce}
      - eval_time: 40m
        alertname: NumasteerClassesNotInForce
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, cluster: main}
            exp_annotations: {summary: "The classes on db (main) do not have their weights; numasteerctl status says why."}
  - interval: 1m
    input_series:
      - {series: 'numasteer_class_weight{instance="db",cluster="main",class="web"}', values: 100+0x45}
      - {series: 'numasteer_class_cpu_seconds_total{instance="db",cluster="main",class="web"}', values: 0+60x45}
      - {series: 'numasteer_class_cpu_wait_seconds_total{instance="db",cluster="main",class="web"}', values: 0+120x45}
      - {series: 'numasteer_class_weight{instance="db",cluster="main",class="fine"}', values: 1+0x45}
      - {series: 'numasteer_class_cpu_seconds_total{instance="db",cluster="main",class="fine"}', values: 0+60x45}
      - {series: 'numasteer_class_cpu_wait_seconds_total{instance="db",cluster="main",class="fine"}', values: 0+120x45}
    alert_rule_test:
      - {eval_time: 0m, alertname: NumasteerClassStarved}
      - eval_time: 40m
        alertname: NumasteerClassStarved
        exp_alerts:
          - exp_labels: {severity: warning, instance: db, cluster: main, class: web}
            exp_annotations: {summary: "The heaviest class, web, on db (main) waits for a CPU longer than it runs."}
