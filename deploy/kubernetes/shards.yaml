# Every shard must see the same folder, so the storage class must offer ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 10Gi }
---
# The pods are alike. Two become the shards, two their backups, and one a spare.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shard
spec:
  replicas: 5
  strategy: # a primary that is stopped hands over to its backup
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: shard }
  template:
    metadata:
      labels: { app: shard }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120 # for a handover, or the last checkpoint
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: shard }
      containers:
        - name: shard
          image: pserver
          command: [pserver, serve]
          env:
            - { name: PSERVER_ETCD, value: "etcd://etcd:2379/digits" }
            - { name: PSERVER_SHARDS, value: "2" }
            - { name: PSERVER_BACKUPS, value: "1" }
            - { name: PSERVER_CHECKPOINT_DIR, value: /checkpoints }
            - { name: PSERVER_METRICS_PORT, value: "7166" }
            - { name: PSERVER_ADDRESS, value: "etcd://etcd:2379/digits" } # for `pserver status`
            - name: PSERVER_ADVERTISE
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: PSERVER_TOKEN
              valueFrom:
                secretKeyRef: { name: pserver, key: token }
          ports:
            - { name: grpc, containerPort: 7164 }
            - { name: lanes, containerPort: 7165 }
            - { name: metrics, containerPort: 7166 }
          startupProbe:
            exec: { command: [pserver, health] }
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 120 # restoring a large checkpoint takes time
          readinessProbe:
            exec: { command: [pserver, health] }
            periodSeconds: 20
            timeoutSeconds: 15
          livenessProbe:
            exec: { command: [pserver, health] }
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 1Gi } # --max-memory follows it
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: checkpoints, mountPath: /checkpoints }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: checkpoints
          persistentVolumeClaim: { claimName: checkpoints }
        - name: tmp
          emptyDir: {}
---
# Nodes are drained of one daemon at a time, so that no shard loses both of its copies.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: shard }
