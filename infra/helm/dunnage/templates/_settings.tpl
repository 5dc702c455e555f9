{{/* The user's settings, with the keys that follow from the chart's own values. */}}
{{- define "dunnage.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- if regexMatch `://[^/"\s]*@` (toJson $settings) }}
{{- fail "settings: an address holds a password, which would be stored in a ConfigMap; use secrets.env or secrets.files" }}
{{- end }}
{{- if not $settings.fleets }}
{{- $_ := set $settings "fleets" (dict "default" (dict "platform" "kubernetes")) }}
{{- end }}
{{- with include "dunnage.neonvm" . }}
{{- $_ := set (get $settings.fleets .).kubernetes.neonvm "listen" (printf "%s:%d" $.Values.bindAddress (int $.Values.neonvm.port)) }}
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

{{/* The name of the fleet that has `kubernetes.neonvm`, if one has. */}}
{{- define "dunnage.neonvm" -}}
{{- $found := list }}
{{- range $name, $fleet := .Values.settings.fleets }}
{{- if kindIs "map" (get ($fleet.kubernetes | default dict) "neonvm") }}{{ $found = append $found $name }}{{ end }}
{{- end }}
{{- if gt (len $found) 1 }}
{{- fail "settings: only one fleet of a release can have kubernetes.neonvm, since agents call a pod of their own cluster" }}
{{- end }}
{{- if and $found (ne .Release.Namespace "kube-system") }}
{{- fail "kubernetes.neonvm needs --namespace kube-system, since Neon's agent looks for its scheduler nowhere else" }}
{{- end }}
{{- join "" $found }}
{{- end }}

{{/* The label by which Neon's agent finds its scheduler. It takes the newest pod, so one that only observes gets none. */}}
{{- define "dunnage.neonvmLabels" -}}
{{- with include "dunnage.neonvm" . }}
{{- $fleet := get $.Values.settings.fleets . }}
{{- $names := $fleet.kubernetes.schedulerName | default "dunnage" }}
{{- if eq (dig "modes" "scheduler" "act" $fleet | toString) "act" }}
name: {{ kindIs "slice" $names | ternary $names (list $names) | first | quote }}
{{- end }}
{{- end }}
{{- end }}
