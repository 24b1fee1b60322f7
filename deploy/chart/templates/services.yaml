apiVersion: v1
kind: Service
metadata:
  {{- include "surefoot.metadata" (list . "" dict) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "surefoot.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# Gives each pod a name, by which its own page and controls can be reached even while no engine is up.
apiVersion: v1
kind: Service
metadata:
  {{- include "surefoot.metadata" (list . "-pods" dict) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "surefoot.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8400, targetPort: http}
