# One `raylance optimize` on a KubeRay cluster that is made for it. No Kubernetes has run this file.
#
# It needs KubeRay 1.5.1 or later. The image is rayproject/ray:2.61.0-py311-cpu after
# `pip install . && raylance precompile`. The secret holds the store's variables, such as AWS_REGION,
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Only the head gets it: tasks bring it to the workers.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raylance-optimize
spec:
  entrypoint: raylance optimize s3://bucket/docs.lance --max-concurrency 64
  runtimeEnvYAML: |
    env_vars:
      RAY_COLOR_PREFIX: "0"
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  backoffLimit: 2  # another try does only what is left
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay makes a token, and gives it to every pod and to the submitter. Ray 2.61 does not start
    # without one. Leave this out for a Ray before 2.52.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 60
    # The driver and both actors live here, so keep this pod off spot nodes.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/raylance:latest
              envFrom:
                - secretRef:
                    name: raylance-storage
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "8", memory: 32Gi}
