{{/* At most 52 characters, since a StatefulSet's pods get a label of its name and a hash. */}}
{{- define "surefoot.name" -}}
{{- $name := ternary .Release.Name (printf "%s-surefoot" .Release.Name) (contains "surefoot" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,51}$" $name) -}}
{{- fail (printf "%s can't name a Service and its pods: give the release a name of up to 43 letters, digits and hyphens, starting with a letter." $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "surefoot.selector" -}}
app.kubernetes.io/name: surefoot
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root, what to add to the name, and more labels. */}}
{{- define "surefoot.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "surefoot.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "surefoot.selector" $root | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ $root.Chart.Name }}-{{ $root.Chart.Version }}
  {{- with index . 2 }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{- define "surefoot.job" -}}
{{ .Release.Namespace }}/{{ include "surefoot.name" . }}
{{- end -}}

{{/* Not by toToml, which writes a whole number from a values file as 2.0. */}}
{{- define "surefoot.tomlValue" -}}
{{- if kindIs "map" . -}}
{{- $pairs := list -}}
{{- range $key, $value := . -}}
{{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "surefoot.tomlValue" $value)) -}}
{{- end -}}
{{- printf "{%s}" (join ", " $pairs) -}}
{{- else -}}
{{- toJson . -}}
{{- end -}}
{{- end -}}

{{- define "surefoot.config" -}}
{{- if and (gt (int .Values.replicas) 1) (not (hasKey .Values.config "room")) -}}
{{- fail "Each proxy has its own queue: with several replicas, set config.room to each one's share of an engine, or to 0." -}}
{{- end -}}
{{- if and (float64 .Values.config.keep_text) (not .Values.secret.adminKey) -}}
{{- fail "Only the operator's key can read kept text: with config.keep_text, set secret.adminKey." -}}
{{- end -}}
{{- range $key, $value := .Values.config }}
{{ $key }} = {{ include "surefoot.tomlValue" $value }}
{{- end }}
{{- end -}}
