{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "surefoot.metadata" (list . "" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "surefoot.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      authorization:
        credentials:
          name: {{ quote .Values.secret.name }}
          key: {{ .Values.podMonitor.key | default .Values.secret.serveKey | quote }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "surefoot.job" . | quote }}}
        # A pod's name lasts as long as its state, and its address doesn't.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}
{{- if .Values.alerts.enabled }}
{{- $rules := .Files.Get "monitoring/alerts.yaml" }}
{{- if .Values.podMonitor.enabled }}
{{- $rules = replace `job=~".*surefoot.*"` (printf "job=%q" (include "surefoot.job" .)) $rules }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "surefoot.metadata" (list . "" .Values.alerts.labels) | nindent 2 }}
spec:
  {{- $rules | trim | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "surefoot.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  surefoot.json: |
    {{- .Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
