apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "dunnage.metadata" (list . (include "dunnage.name" .)) | nindent 2 }}
data:
  settings.json: |
    {{- include "dunnage.settings" . | nindent 4 }}
