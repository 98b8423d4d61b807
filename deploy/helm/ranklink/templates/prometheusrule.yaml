{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: ranklinkd
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml .Values.prometheusRule.labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
