{{- $unlisting := 5 }}
{{- $closing := 15 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "surefoot.metadata" (list . "" dict) | nindent 2 }}
spec:
  serviceName: {{ include "surefoot.name" . }}-pods
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "surefoot.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "surefoot.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "surefoot.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service's variables could be taken for SUREFOOT_* settings
      terminationGracePeriodSeconds: {{ add $unlisting .Values.config.drain $closing }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: surefoot
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [surefoot, serve]
          args:
            - "--host={{ .Values.host }}"
            - --port=8400
            - --config=/etc/surefoot/surefoot.toml
            - --upstream-file=/etc/surefoot/upstreams
          env:
            - {name: SUREFOOT_STATE, value: /state/proxy.db}  # a variable, so that `surefoot controls` has it too
            {{- range $variable, $value := dict "SERVE" "serveKey" "API" "apiKey" "ADMIN" "adminKey" "JUDGE" "judgeKey" }}
            {{- with get $.Values.secret $value }}
            - name: SUREFOOT_{{ $variable }}_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote $.Values.secret.name }}, key: {{ quote . }}}
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8400}
          startupProbe:
            httpGet: {path: /surefoot/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /surefoot/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:  # SIGTERM closes the port at once, so the Service must have dropped the pod by then
              exec:
                command: [sleep, {{ quote $unlisting }}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/surefoot, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "surefoot.name" . }}}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.state.size }}
