{{- $name := include "dunnage.name" . }}
{{- with .Values.monitoring }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "dunnage.metadata" (list $ $name .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dunnage.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
{{- end }}
{{- if .prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "dunnage.metadata" (list $ $name .labels) | nindent 2 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "dunnage.metadata" (list $ (printf "%s-grafana" $name) (merge (deepCopy .labels) (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  dunnage.json: {{ $.Files.Get "files/grafana.json" | toJson }}
{{- end }}
{{- end }}
