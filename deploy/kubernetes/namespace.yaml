---
# Source: ranklink/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: "ranklink"
  labels:
    # Lower levels forbid hostNetwork, hostPID and hostPath.
    pod-security.kubernetes.io/enforce: privileged
