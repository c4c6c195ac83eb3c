# NOT RUN ON A CLUSTER: the tests check this against Kubernetes' schema, and check the flags.
#
# A trainer's pod mounts the same hostPath at /run/offloadd. Pods with one user id share their
# jobs. A pod has no descriptor store, so its jobs end with it, and it is replaced only by hand.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: offloadd
spec:
  selector:
    matchLabels: {app: offloadd}
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: offloadd}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7801"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300
      containers:
        - name: offloadd
          image: offloadd  # From the Dockerfile beside this, in your registry.
          args: [--socket, /run/offloadd/offloadd.sock, --socket-mode, "666", --metrics, "0.0.0.0:7801"]
          ports:
            - {name: metrics, containerPort: 7801}
          resources:
            requests: {cpu: "16", memory: 512Gi}
            limits: {memory: 512Gi}  # Jobs are admitted up to this.
          readinessProbe:
            exec: {command: [offloadctl, status]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/offloadd}
      volumes:
        - name: sockets
          hostPath: {path: /run/offloadd, type: DirectoryOrCreate}
