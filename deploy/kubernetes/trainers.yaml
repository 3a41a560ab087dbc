# A trainer that fails or is preempted is started again, and joins the running job.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore # preemption does not count towards backoffLimit
        onPodConditions:
          - { type: DisruptionTarget, status: "True" }
  template:
    metadata:
      labels: { app: trainer }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true # as process 1, Python would ignore SIGTERM
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: trainer
          image: pserver-demo
          command: [python, digits.py]
          env:
            - { name: PSERVER_ADDRESS, value: "etcd://etcd:2379/digits" }
            - { name: WORLD_SIZE, value: "2" } # the first round waits for this many
            - { name: OMP_NUM_THREADS, value: "1" }
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: PSERVER_TOKEN
              valueFrom:
                secretKeyRef: { name: pserver, key: token }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: tmp
          emptyDir: {}
