{{/* The user's settings, with the keys that follow from the chart's own values. */}}
{{- define "dunnage.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- if regexMatch `://[^/"\s]*@` (toJson $settings) }}
{{- fail "settings: an address holds a password, which would be stored in a ConfigMap; use secrets.env or secrets.files" }}
{{- end }}
{{- if not $settings.fleets }}
{{- $_ := set $settings "fleets" (dict "default" (dict "platform" "kubernetes")) }}
{{- end }}
{{- $api := $settings.api | default dict }}
{{- if .Values.api.open }}
{{- $_ := set $api "open" true }}
{{- else }}
{{- $_ := set $api "tokenFile" "/etc/dunnage/token/token" }}
{{- end }}
{{- if .Values.webhook.enabled }}
{{- $_ := set $api "https" (printf "%s:%d" .Values.bindAddress (int .Values.webhook.port)) }}
{{- $_ := set $api "certFile" "/etc/dunnage/tls/tls.crt" }}
{{- $_ := set $api "keyFile" "/etc/dunnage/tls/tls.key" }}
{{- end }}
{{- $_ := set $settings "api" $api }}
{{- $_ := set $settings "http" (printf "%s:8480" .Values.bindAddress) }}
{{- toPrettyJson $settings }}
{{- end }}
