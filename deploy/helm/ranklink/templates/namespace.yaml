{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace | quote }}
  labels:
    # Lower levels forbid hostNetwork, hostPID and hostPath.
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
