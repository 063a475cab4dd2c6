# A Job that is retried after a failure, unless `recorders run` finds that a retry will not help.
# The reason is in each failed pod's status: kubectl describe pod POD.
apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  podFailurePolicy:
    rules:
      # A preemption or a drained node is no fault of the job's, and uses up no retry.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # The verdict is to stop.
      - action: FailJob
        onExitCodes:
          containerName: trainer
          operator: In
          values: [3]
      # The verdict is to exclude a host. No rule can keep the next pod off a node, so cordon the
      # one that the message names. The retry counts, because it may land there again.
      - action: Count
        onExitCodes:
          containerName: trainer
          operator: In
          values: [4]
  template:
    spec:
      # A podFailurePolicy needs this.
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-image
          # Keep this outside torchrun, which exits with 1 whatever its workers' statuses were.
          command: [recorders, run, --exit-verdict, --, python, train.py]
          env:
            - name: RECORDERS_JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - name: RECORDERS_JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: RECORDERS_HOST
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: RECORDERS_REPLICAS
              value: "2" # The same as completions.
            # A crash loop shows only if the earlier attempts outlive their pods.
            - name: RECORDERS_DIR
              value: gs://your-bucket/runs
