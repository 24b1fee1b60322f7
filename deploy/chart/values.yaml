# Required: the image that you built from the Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required: the URL of each engine. Running proxies follow a change, with no restart.
upstreams: []

secret:
  # Required: a Secret in the release's namespace. The others name its entries, and an empty one is not used.
  name: ""
  serveKey: serve-key  # SUREFOOT_SERVE_KEY, which clients give
  apiKey: ""  # SUREFOOT_API_KEY, which the engines get
  adminKey: ""  # SUREFOOT_ADMIN_KEY, for controls and kept text on the page
  judgeKey: ""  # SUREFOOT_JUDGE_KEY

# The settings of `surefoot serve`, by their names in its TOML file. A change restarts the pods.
config:
  drain: 120

# Each proxy has its own queue, so more than one needs config.room: each one's share of an engine, or 0.
replicas: 1

# A volume for each pod, at /state. Kubernetes can't change these once the release is installed.
state:
  size: 1Gi
  storageClass: ""  # the cluster's default; SQLite needs a disk, not NFS

host: 0.0.0.0  # or "::" where pods have IPv6 alone
service:
  type: ClusterIP
  port: 8400
  annotations: {}

# These two need the Prometheus Operator, and `labels` by which your Prometheus selects them.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
  key: ""  # the Secret's entry with one of the serve keys, if secret.serveKey has several
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

resources:
  requests:
    cpu: 500m
    memory: 256Mi  # an idle worker takes about half of this
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

# For policy files, pools and certificates.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
