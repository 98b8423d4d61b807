---
# Source: ranklink/templates/daemonset.yaml
# Outside kube-system, GKE admits this priority class only where a quota covers it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: ranklinkd
  namespace: "ranklink"
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: ["system-node-critical"]
---
# Source: ranklink/templates/daemonset.yaml
# One ranklinkd on every node. It needs the Secret ranklink-key: see docs/guides/launchers.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ranklinkd
  namespace: "ranklink"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ranklinkd
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A second daemon on a node would find the port and the run directory taken.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ranklinkd
    spec:
      # The sockets that ranks are given use the node's NICs, and outlive this pod.
      hostNetwork: true
      # A job's root may be a name that only the cluster's DNS knows.
      dnsPolicy: ClusterFirstWithHostNet
      # The daemon watches ranks' processes.
      hostPID: true
      # A Service named ranklinkd would set RANKLINKD_PORT and more, which the daemon refuses.
      enableServiceLinks: false
      automountServiceAccountToken: false
      priorityClassName: "system-node-critical"
      terminationGracePeriodSeconds: 15
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: ranklinkd
          image: "ranklink:0.1.0"
          args:
            - --key-file=/etc/ranklink/cluster.key
            # The node's name must stay the same when the pod is replaced.
            - --node-name=$(NODE_NAME)
            # On an IPv6 cluster, write [::] for the address.
            - --metrics=0.0.0.0:16598
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: peers
              containerPort: 16600
            - name: metrics
              containerPort: 16598
          startupProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # For RDMA, add limits that ask your device plugin for /dev/infiniband, such as
          # rdma/YOUR_RESOURCE: 1. A hostPath does not grant access.
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            # Root owns the key and the run directory. It needs no capability to use them.
            runAsUser: 0
            capabilities:
              drop: [ALL]
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: run
              mountPath: /run/ranklink
            - name: key
              mountPath: /etc/ranklink
              readOnly: true
      volumes:
        - name: run
          hostPath:
            path: /run/ranklink
            type: DirectoryOrCreate
        - name: key
          secret:
            secretName: "ranklink-key"
            # 0400. The daemon refuses the default, 0644, and the 0440 that an fsGroup would make.
            defaultMode: 256
