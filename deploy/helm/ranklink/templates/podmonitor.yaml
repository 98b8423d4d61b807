{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ranklinkd
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml .Values.podMonitor.labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ranklinkd
  podMetricsEndpoints:
    - port: metrics
      # An unhealthy daemon is restarted within 30 s, and must be scraped before that.
      interval: 15s
      relabelings:
        # The alerts and the dashboard expect this job.
        - targetLabel: job
          replacement: ranklink
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_node_name]
        # A node's series go on when its pod is replaced.
        - action: labeldrop
          regex: pod
{{- end }}
