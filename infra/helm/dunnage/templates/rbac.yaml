{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "dunnage.metadata" (list . (include "dunnage.account" .)) | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
{{- range $file := list "kubernetes/rbac.yaml" "cortex/rbac.yaml" "openstack/hypervisors.yaml" }}
{{- range $.Files.Get (printf "files/%s" $file) | splitList "\n---\n" }}
{{- $role := fromYaml . }}
{{- $job := trimPrefix "dunnage-" $role.metadata.name }}
{{- $wanted := or (get $.Values.rbac.roles $job) (and (eq $job "neonvm") (include "dunnage.neonvm" $)) }}
{{- if and (eq $role.kind "ClusterRole") $wanted }}
{{- if $.Values.rbac.createRoles }}
{{- $_ := set $role.metadata "labels" (include "dunnage.labels" $ | fromYaml) }}
---
{{ toYaml $role }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "dunnage.name" $ }}-{{ $job }}
  labels:
    {{- include "dunnage.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role.metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "dunnage.account" $ | quote }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
