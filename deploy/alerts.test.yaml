# promtool test rules deploy/alerts.test.yaml
rule_files: [chart/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a proxy that stays down, but not one that restarts, or another program
    interval: 1m
    input_series:
      - {series: 'up{job="ai/surefoot", instance="a"}', values: 1 0x20}
      - {series: 'up{job="ai/surefoot", instance="b"}', values: 1x6 0 0 0 1x10}
      - {series: 'up{job="vllm", instance="c"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: SurefootDown}
      - eval_time: 9m
        alertname: SurefootDown
        exp_alerts:
          - exp_labels: {severity: critical, job: ai/surefoot, instance: a}
            exp_annotations:
              summary: a is not being scraped.
              description: &down Read the proxy's log. If it runs, check that Prometheus has one of its serve keys.

  - name: no proxy at all
    interval: 1m
    input_series:
      - {series: 'up{job="vllm", instance="c"}', values: 1x20}
    alert_rule_test:
      - eval_time: 9m
        alertname: SurefootDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: surefoot is not being scraped., description: *down}

  - name: a has lost both engines, b has lost one, and another was taken off the list
    interval: 1m
    input_series:
      - {series: 'surefoot_upstream_up{job="surefoot", instance="a", upstream="one"}', values: 1 0x20}
      - {series: 'surefoot_upstream_up{job="surefoot", instance="a", upstream="two"}', values: 1 0x20}
      - {series: 'surefoot_upstream_up{job="surefoot", instance="a", upstream="old"}', values: NaN+0x21}
      - {series: 'surefoot_upstream_up{job="surefoot", instance="b", upstream="one"}', values: 1 0x20}
      - {series: 'surefoot_upstream_up{job="surefoot", instance="b", upstream="two"}', values: 1x21}
      - {series: 'surefoot_upstream_up{job="surefoot", instance="b", upstream="old"}', values: NaN+0x21}
    alert_rule_test:
      - {eval_time: 2m, alertname: SurefootNoUpstream}
      - eval_time: 5m
        alertname: SurefootNoUpstream
        exp_alerts:
          - exp_labels: {severity: critical, job: surefoot, instance: a}
            exp_annotations:
              summary: a can reach no engine.
              description: Check the engines, their URLs and the network between.
      - {eval_time: 9m, alertname: SurefootReplicaDown}
      - eval_time: 15m
        alertname: SurefootReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: surefoot, upstream: one}
            exp_annotations:
              summary: one fails its health checks.
              description: Start it again, or take it off the list of upstreams.

  - name: errors over all proxies, but not a small share, a small number, or the clients' own
    interval: 1m
    input_series:
      - {series: 'surefoot_requests_total{job="surefoot", instance="a", model="bad", result="error"}', values: 0+10x30}
      - {series: 'surefoot_requests_total{job="surefoot", instance="b", model="bad", result="ok"}', values: 0+90x30}
      - {series: 'surefoot_requests_total{job="surefoot", instance="a", model="busy", result="error"}', values: 0+4x30}
      - {series: 'surefoot_requests_total{job="surefoot", instance="b", model="busy", result="ok"}', values: 0+96x30}
      - {series: 'surefoot_requests_total{job="surefoot", model="rare", result="error"}', values: 0+0.3x30}
      - {series: 'surefoot_requests_total{job="surefoot", result="error", reason="model"}', values: 0+50x30}
      - {series: 'surefoot_requests_total{job="surefoot", model="m", result="error", reason="invalid_input"}', values: 0+9x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: SurefootErrors}
      - eval_time: 25m
        alertname: SurefootErrors
        exp_alerts:
          - exp_labels: {severity: critical, job: surefoot, model: bad}
            exp_annotations:
              summary: 10% of the requests for bad fail.
              description: Read their errors in the log. To rule out steering, run `surefoot controls off`.

  - name: a fifth wait long, but not a twentieth
    interval: 1m
    input_series:
      - {series: 'surefoot_queue_seconds_bucket{job="surefoot", model="slow", le="30.0"}', values: 0+80x30}
      - {series: 'surefoot_queue_seconds_bucket{job="surefoot", model="slow", le="60.0"}', values: 0+100x30}
      - {series: 'surefoot_queue_seconds_bucket{job="surefoot", model="slow", le="+Inf"}', values: 0+100x30}
      - {series: 'surefoot_queue_seconds_bucket{job="surefoot", model="quick", le="30.0"}', values: 0+95x30}
      - {series: 'surefoot_queue_seconds_bucket{job="surefoot", model="quick", le="60.0"}', values: 0+100x30}
      - {series: 'surefoot_queue_seconds_bucket{job="surefoot", model="quick", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: SurefootLongQueue}
      - eval_time: 25m
        alertname: SurefootLongQueue
        exp_alerts:
          - exp_labels: {severity: warning, job: surefoot, model: slow}
            exp_annotations:
              summary: A tenth of the requests for slow wait over 30 seconds for an engine.
              description: Add a replica, or raise --room if the engines have room to spare.

  - name: a guard that is off until it is reset, and one that has tightened for an hour
    interval: 5m
    input_series:
      - {series: 'surefoot_guard_state{job="surefoot", instance="a", model="m", kind="maths"}', values: 0 0 1x20}
      - {series: 'surefoot_guard_steps_total{job="surefoot", instance="a", model="m", kind="maths"}', values: 0 0 1x20}
      - {series: 'surefoot_guard_state{job="surefoot", instance="b", model="m", kind="maths"}', values: 0 0 2x14 0x5}
      - {series: 'surefoot_guard_steps_total{job="surefoot", instance="b", model="m", kind="maths"}', values: 0 0 1x20}
      - {series: 'surefoot_guard_state{job="surefoot", instance="reset", model="m", kind="maths"}', values: 0 0 1 0x19}
      - {series: 'surefoot_guard_steps_total{job="surefoot", instance="reset", model="m", kind="maths"}', values: 0 0 1x20}
    alert_rule_test:
      - {eval_time: 6m, alertname: SurefootGuardStepped}
      - eval_time: 20m
        alertname: SurefootGuardStepped
        exp_alerts:
          - exp_labels: {severity: warning, job: surefoot, instance: a, model: m, kind: maths}
            exp_annotations:
              summary: Too many answers changed, so a has tightened steering m, maths.
              description: &guard See the proxy's page. Set any other proxies likewise, or fit a policy and reset the guard.
          - &stopped
            exp_labels: {severity: warning, job: surefoot, instance: b, model: m, kind: maths}
            exp_annotations:
              summary: Too many answers changed, so b has stopped steering m, maths.
              description: *guard
      - {eval_time: 75m, alertname: SurefootGuardStepped, exp_alerts: [*stopped]}
      - {eval_time: 90m, alertname: SurefootGuardStepped}

  - name: most audits dropped, or all, but not a third, or a handful
    interval: 1m
    input_series:
      - {series: 'surefoot_audits_dropped_total{job="surefoot", model="most", cause="busy"}', values: 0+2x70}
      - {series: 'surefoot_audits_total{job="surefoot", model="most", outcome="same"}', values: 0+1x70}
      - {series: 'surefoot_audits_dropped_total{job="surefoot", model="all", cause="error"}', values: 0+2x70}
      - {series: 'surefoot_audits_dropped_total{job="surefoot", model="third", cause="busy"}', values: 0+2x70}
      - {series: 'surefoot_audits_total{job="surefoot", model="third", outcome="same"}', values: 0+4x70}
      - {series: 'surefoot_audits_dropped_total{job="surefoot", model="handful", cause="shutdown"}', values: 0 5x70}
    alert_rule_test:
      - {eval_time: 30m, alertname: SurefootAuditsDropped}
      - eval_time: 60m
        alertname: SurefootAuditsDropped
        exp_alerts:
          - exp_labels: {severity: warning, job: surefoot, model: most}
            exp_annotations:
              summary: Most audits of most are dropped, so its guard sees little.
              description: &dropped The page gives the cause. If it is busy or backlog, add a replica or lower --audit.
          - exp_labels: {severity: warning, job: surefoot, model: all}
            exp_annotations:
              summary: Most audits of all are dropped, so its guard sees little.
              description: *dropped

  - name: a can't write its state and b can't read it, but c failed only once and drops log lines
    interval: 1m
    input_series:
      - {series: 'surefoot_open_requests{job="surefoot", instance="a"}', values: 0x20}
      - {series: 'surefoot_controls{job="surefoot", instance="a", scope="all"}', values: 0x20}
      - {series: 'surefoot_dropped_total{job="surefoot", instance="a", what="state"}', values: 0+9x20}
      - {series: 'surefoot_open_requests{job="surefoot", instance="b"}', values: 0x20}
      - {series: 'surefoot_open_requests{job="surefoot", instance="c"}', values: 0x20}
      - {series: 'surefoot_controls{job="surefoot", instance="c", scope="all"}', values: 0x20}
      - {series: 'surefoot_dropped_total{job="surefoot", instance="c", what="state"}', values: 0 1x20}
      - {series: 'surefoot_dropped_total{job="surefoot", instance="c", what="log"}', values: 0+9x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: SurefootStateFailing}
      - eval_time: 15m
        alertname: SurefootStateFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: surefoot, instance: a}
            exp_annotations:
              summary: a can't use its state, so no guard steps and no control can be changed.
              description: &state Read state_failed in the log. The disk may be full, or the file locked.
          - exp_labels: {severity: warning, job: surefoot, instance: b}
            exp_annotations:
              summary: b can't use its state, so no guard steps and no control can be changed.
              description: *state
