{{/* It leaves room for the longest suffix. */}}
{{- define "dunnage.name" -}}
{{ contains "dunnage" .Release.Name | ternary .Release.Name (printf "%s-dunnage" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "dunnage.selector" -}}
app.kubernetes.io/name: dunnage
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dunnage.labels" -}}
{{ include "dunnage.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* For (list $ NAME), and optionally further labels. */}}
{{- define "dunnage.metadata" -}}
{{- $root := first . -}}
name: {{ index . 1 | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "dunnage.labels" $root | nindent 2 }}
  {{- range slice . 2 }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{- define "dunnage.account" -}}
{{ .Values.serviceAccount.name | default (include "dunnage.name" .) }}
{{- end }}

{{- define "dunnage.tokenSecret" -}}
{{ .Values.api.tokenSecret | default (printf "%s-api-token" (include "dunnage.name" .)) }}
{{- end }}

{{- define "dunnage.tlsSecret" -}}
{{ .Values.webhook.tlsSecret | default (printf "%s-webhook" (include "dunnage.name" .)) }}
{{- end }}
