{{- if .Values.exampleJob }}
# Two ranks, one to a pod, run the demo. It needs the Secret demo-job: see docs/guides/launchers.md.
apiVersion: v1
kind: Service
metadata:
  name: demo
  namespace: {{ .Release.Namespace | quote }}
spec:
  # Headless: it only gives rank 0's pod the name demo-0.demo.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: demo
---
apiVersion: batch/v1
kind: Job
metadata:
  name: demo
  namespace: {{ .Release.Namespace | quote }}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A lost rank cannot rejoin.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      subdomain: demo
      # So that rank 0's name resolves to its node, where the daemon listens.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: rank
          image: {{ include "ranklink.image" . }}
          command: [python, /opt/ranklink/examples/demo.py]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "2"
            - name: RANKLINK_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            # Fully qualified, because the daemon resolves it, perhaps in another namespace.
            - name: RANKLINK_ROOT
              value: demo-0.demo.{{ .Release.Namespace }}.svc
            # Unrelated pods often share a uid, so the uid cannot keep them out of this job.
            - name: RANKLINK_SECRET
              valueFrom:
                secretKeyRef:
                  name: demo-job
                  key: secret
          securityContext:
            # Not root, since the daemon lets root see every job on the node.
            runAsNonRoot: true
            runAsUser: 1000
            capabilities:
              drop: [ALL]
            allowPrivilegeEscalation: false
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            # The directory, since a restart replaces the sockets in it.
            - name: ranklink
              mountPath: /run/ranklink
              readOnly: true
      volumes:
        - name: ranklink
          hostPath:
            path: /run/ranklink
            type: Directory
{{- end }}
