{{- if .Values.webhook.enabled }}
{{- $service := printf "%s-api" (include "dunnage.name" .) }}
{{- $authority := b64enc .Values.webhook.caBundle }}
{{- if not .Values.webhook.tlsSecret }}
{{- $name := include "dunnage.tlsSecret" . }}
{{- /* An upgrade keeps the certificate. The authority's key is stored nowhere. */}}
{{- $data := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict }}
{{- if not (hasKey $data "ca.crt") }}
{{- $host := printf "%s.%s.svc" $service .Release.Namespace }}
{{- $signer := genCA $service 3650 }}
{{- $pair := genSignedCert $service nil (list $host) 3650 $signer }}
{{- $data = dict "ca.crt" (b64enc $signer.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
{{- $authority = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "dunnage.metadata" (list . $name) | nindent 2 }}
data: {{ toJson $data }}
{{- else if not (or $authority .Values.webhook.annotations) }}
{{- fail "webhook.tlsSecret needs webhook.caBundle, or an annotation that has it injected" }}
{{- end }}
{{- $configuration := .Files.Get "files/cortex/webhook.yaml" | fromYaml }}
{{- $labels := include "dunnage.labels" . | fromYaml }}
{{- $_ := set $configuration "metadata" (dict "name" (printf "%s-pipelines" (include "dunnage.name" .)) "labels" $labels "annotations" .Values.webhook.annotations) }}
{{- range $configuration.webhooks }}
{{- $_ := mergeOverwrite .clientConfig.service (dict "name" $service "namespace" $.Release.Namespace "port" (int $.Values.webhook.port)) }}
{{- if $authority }}{{ $_ := set .clientConfig "caBundle" $authority }}{{ end }}
{{- end }}
---
{{ toYaml $configuration }}
{{- end }}
