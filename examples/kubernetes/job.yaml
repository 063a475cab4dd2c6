# An Indexed Job of two pods. Kubernetes gives a pod only JOB_COMPLETION_INDEX; the first four
# variables map the rest. With torchrun as the command, they still name the run and the hosts.
apiVersion: batch/v1
kind: Job
metadata:
  name: llama
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 3
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-image
          command: [python, train.py]
          env:
            - name: RECORDERS_JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            # Keeps this Job apart from another of the same name. Without it, they are one run.
            - name: RECORDERS_JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            # The node, which someone can drain, rather than the pod.
            - name: RECORDERS_HOST
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: RECORDERS_REPLICAS
              value: "2" # The same as completions.
            # A pod's own disk dies with it.
            - name: RECORDERS_DIR
              value: gs://your-bucket/runs
            - name: RECORDERS_METADATA
              value: stack=pytorch,team=pretraining
