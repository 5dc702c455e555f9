{{- if and (include "dunnage.neonvm" .) .Values.neonvm.networkPolicy }}
{{- $component := dict "app.kubernetes.io/component" "actuator" }}
# The agent sends no credentials, so only its pods may reach its port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "dunnage.metadata" (list . (printf "%s-actuator" (include "dunnage.name" .)) $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "dunnage.selector" . | fromYaml | merge (deepCopy $component) | toJson }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ toJson .Values.neonvm.agentLabels }}
      ports: [{protocol: TCP, port: {{ int .Values.neonvm.port }}}]
    - ports: [{protocol: TCP, port: 8480}]
{{- end }}
