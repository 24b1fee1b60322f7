apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "surefoot.metadata" (list . "" dict) | nindent 2 }}
data:
  surefoot.toml: |
    {{- include "surefoot.config" . | trim | nindent 4 }}
  upstreams: |
    {{- join "\n" .Values.upstreams | nindent 4 }}
