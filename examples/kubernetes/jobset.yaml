# A JobSet whose role "trainer" is two Jobs (two TPU slices, say) of four pods each. Give every
# further role the same variables. They also fit the pod template of a Kubeflow training runtime.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llama
spec:
  failurePolicy:
    maxRestarts: 3
  replicatedJobs:
    - name: trainer
      replicas: 2
      template:
        spec:
          completions: 4
          parallelism: 4
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: your-image
                  command: [python, train.py]
                  env:
                    # The JobSet's name and uid, since a restart replaces its Jobs.
                    - name: RECORDERS_JOB_NAME
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-name']
                    - name: RECORDERS_JOB_UID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-uid']
                    - name: RECORDERS_ROLE
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/replicatedjob-name']
                    - name: RECORDERS_ROLE_ORDER
                      value: trainer # All roles, with commas. The first leads.
                    - name: RECORDERS_JOB_INDEX
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/job-index']
                    - name: RECORDERS_JOB_COUNT
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['jobset.sigs.k8s.io/replicatedjob-replicas']
                    - name: RECORDERS_REPLICAS
                      value: "4" # The same as completions.
                    - name: RECORDERS_HOST
                      valueFrom:
                        fieldRef:
                          fieldPath: spec.nodeName
                    - name: RECORDERS_DIR
                      value: gs://your-bucket/runs
