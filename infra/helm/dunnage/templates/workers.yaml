{{- range $worker, $own := .Values.workers }}
{{- $pod := mergeOverwrite (deepCopy $.Values.pods) (deepCopy $own) }}
{{- $name := printf "%s-%s" (include "dunnage.name" $) $worker }}
{{- $component := dict "app.kubernetes.io/component" $worker }}
{{- $selector := include "dunnage.selector" $ | fromYaml | merge (deepCopy $component) }}
{{- $webhook := and (eq $worker "api") $.Values.webhook.enabled }}
{{- $neonvm := and (eq $worker "actuator") (include "dunnage.neonvm" $) }}
{{- $labels := deepCopy $selector }}
{{- if $neonvm }}{{ $labels = merge $labels (include "dunnage.neonvmLabels" $ | fromYaml) }}{{ end }}
{{- /* Secrets by their folder under /etc/dunnage. */}}
{{- $secrets := dict }}
{{- range $.Values.secrets.files }}{{ $_ := set $secrets (printf "secrets/%s" .) . }}{{ end }}
{{- if and (eq $worker "api") (not $.Values.api.open) }}{{ $_ := set $secrets "token" (include "dunnage.tokenSecret" $) }}{{ end }}
{{- if $webhook }}{{ $_ := set $secrets "tls" (include "dunnage.tlsSecret" $) }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dunnage.metadata" (list $ $name $component) | nindent 2 }}
spec:
  replicas: {{ int $pod.replicas }}
  # A standby is ready, so the new pod has caught up before the old one goes.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge $labels $pod.labels | toJson }}
      annotations: {{ merge (dict "checksum/settings" (include "dunnage.settings" $ | sha256sum)) $pod.annotations | toJson }}
    spec:
      serviceAccountName: {{ include "dunnage.account" $ | quote }}
      enableServiceLinks: false
      {{- range $key := list "automountServiceAccountToken" "securityContext" "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{ $key }}: {{ index $pod $key | toJson }}
      {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ toJson $selector }}
      containers:
        - name: {{ $worker }}
          image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [run, {{ $worker }}, --config, /etc/dunnage/settings/settings.json]
          {{- with $pod.env }}
          env: {{ toJson . }}
          {{- end }}
          {{- with $.Values.secrets.env }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8480}
            {{- if $webhook }}
            - {name: https, containerPort: {{ int $.Values.webhook.port }}}
            {{- end }}
            {{- if $neonvm }}
            - {name: neonvm-agent, containerPort: {{ int $.Values.neonvm.port }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          # Patient, since a long planning pass holds up the answer.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          # Workers go on without Redis, so the api must stay in its Service then.
          readinessProbe:
            httpGet: {path: "/readyz?redis=optional", port: http}
            periodSeconds: 5
            timeoutSeconds: 8
            failureThreshold: 3
          resources: {{ toJson $pod.resources }}
          securityContext: {{ toJson $pod.containerSecurityContext }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /etc/dunnage/settings, readOnly: true}
            {{- range $number, $folder := keys $secrets | sortAlpha }}
            - {name: secret-{{ $number }}, mountPath: {{ printf "/etc/dunnage/%s" $folder | quote }}, readOnly: true}
            {{- end }}
            {{- range $pod.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: settings, configMap: {name: {{ include "dunnage.name" $ | quote }}}}
        {{- range $number, $folder := keys $secrets | sortAlpha }}
        - {name: secret-{{ $number }}, secret: {secretName: {{ get $secrets $folder | quote }}}}
        {{- end }}
        {{- range $pod.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if gt (int $pod.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "dunnage.metadata" (list $ $name $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- end }}
