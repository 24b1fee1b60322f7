# For proxies that are scraped under a job with "surefoot" in its name.
groups:
  - name: surefoot
    rules:
      - alert: SurefootDown
        expr: up{job=~".*surefoot.*"} == 0 or absent(up{job=~".*surefoot.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.instance "surefoot" }} is not being scraped.'
          description: Read the proxy's log. If it runs, check that Prometheus has one of its serve keys.

      # A replica that was taken off the list is NaN, which no comparison lets through.
      - alert: SurefootNoUpstream
        expr: max by (job, instance) (surefoot_upstream_up{job=~".*surefoot.*"} >= 0) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can reach no engine."
          description: Check the engines, their URLs and the network between.

      - alert: SurefootReplicaDown
        expr: |
          count by (job, upstream) (
            surefoot_upstream_up{job=~".*surefoot.*"} == 0
            and on (job, instance) surefoot_upstream_up{job=~".*surefoot.*"} == 1
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} fails its health checks."
          description: Start it again, or take it off the list of upstreams.

      # Requests with a wrong key or an unknown model have no model, and so can't set this off.
      - alert: SurefootErrors
        expr: |
          (sum by (job, model) (
            increase(surefoot_requests_total{job=~".*surefoot.*", model!="", result="error", reason!~"invalid_.*"}[10m])
          ) >= 5)
          / sum by (job, model) (increase(surefoot_requests_total{job=~".*surefoot.*"}[10m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          description: Read their errors in the log. To rule out steering, run `surefoot controls off`.

      - alert: SurefootLongQueue
        expr: |
          histogram_quantile(0.9,
            sum by (job, model, le) (rate(surefoot_queue_seconds_bucket{job=~".*surefoot.*"}[10m]))
          ) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests for {{ $labels.model }} wait over 30 seconds for an engine.
          description: Add a replica, or raise --room if the engines have room to spare.

      # A step holds until it is undone. Tightening needs only a look, so it is told of for an hour.
      - alert: SurefootGuardStepped
        expr: |
          max by (job, instance, model, kind) (
            surefoot_guard_state{job=~".*surefoot.*"} == 2
            or surefoot_guard_state{job=~".*surefoot.*"} == 1
              and increase(surefoot_guard_steps_total{job=~".*surefoot.*"}[1h]) > 0
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            Too many answers changed, so {{ $labels.instance }} has
            {{ if eq $value 2.0 }}stopped{{ else }}tightened{{ end }} steering {{ $labels.model }}, {{ $labels.kind }}.
          description: See the proxy's page. Set any other proxies likewise, or fit a policy and reset the guard.

      - alert: SurefootAuditsDropped
        expr: |
          (sum by (job, model) (increase(surefoot_audits_dropped_total{job=~".*surefoot.*"}[6h])) >= 20)
          unless sum by (job, model) (increase(surefoot_audits_total{job=~".*surefoot.*"}[6h]))
            >= sum by (job, model) (increase(surefoot_audits_dropped_total{job=~".*surefoot.*"}[6h]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Most audits of {{ $labels.model }} are dropped, so its guard sees little.
          description: The page gives the cause. If it is busy or backlog, add a replica or lower --audit.

      # The state's own metrics are left out of a scrape while it can't be read.
      - alert: SurefootStateFailing
        expr: |
          sum by (job, instance) (increase(surefoot_dropped_total{job=~".*surefoot.*", what="state"}[5m])) > 0
          or count by (job, instance) (surefoot_open_requests{job=~".*surefoot.*"})
            unless on (job, instance) surefoot_controls{job=~".*surefoot.*"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't use its state, so no guard steps and no control can be changed."
          description: Read state_failed in the log. The disk may be full, or the file locked.
