image:
  repository: ranklink
  # Empty means the chart's appVersion.
  tag: ""
imagePullSecrets: []

# The Secret that holds cluster.key. The chart never makes a key, so no release history has one.
keySecret: ranklink-key

# More flags for ranklinkd, such as --log-format=json.
extraArgs: []

metrics:
  # On an IPv6 cluster, write "[::]".
  address: 0.0.0.0
  port: 16598

# A class that starts with "system-" also gets a ResourceQuota, without which GKE refuses it.
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists

# For RDMA, add limits that ask your device plugin for /dev/infiniband. A hostPath does not grant
# access.
resources:
  requests:
    cpu: 100m
    memory: 128Mi

# These two need the Prometheus Operator. The labels are those that your Prometheus selects by.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap, for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# For `helm template`. `helm install` needs the namespace to exist already.
createNamespace: false
# Two ranks that run the demo. They need the Secret demo-job.
exampleJob: false
