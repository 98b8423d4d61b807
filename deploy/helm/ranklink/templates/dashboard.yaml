{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: ranklink-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml .Values.dashboard.labels | nindent 4 }}
data:
  ranklink.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
