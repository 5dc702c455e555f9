apiVersion: v1
kind: Service
metadata:
  {{- include "dunnage.metadata" (list . (printf "%s-api" (include "dunnage.name" .))) | nindent 2 }}
  annotations: {{ toJson .Values.api.service.annotations }}
spec:
  type: {{ .Values.api.service.type }}
  {{- with .Values.api.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "dunnage.selector" . | nindent 4 }}
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: {{ int .Values.api.service.port }}, targetPort: http}
    {{- if .Values.webhook.enabled }}
    - {name: https, port: {{ int .Values.webhook.port }}, targetPort: https}
    {{- end }}
{{- if and .Values.api.open .Values.api.tokenSecret }}
{{- fail "give api.tokenSecret or api.open, not both" }}
{{- else if not (or .Values.api.open .Values.api.tokenSecret) }}
{{- $name := include "dunnage.tokenSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "dunnage.metadata" (list . $name) | nindent 2 }}
data:
  # An upgrade keeps it.
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
