# Qwen3-30B-A3B on 8 nodes of 8 GPUs, for KubeRay 1.7. See docs/cluster.md.
# Set the image and the claim. The claim holds this repository's examples/ and your prompts.jsonl.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: qwen3-30b-a3b
spec:
  entrypoint: examples/kuberay/job.sh train examples/launchers/qwen3-30b-a3b-64gpu.yaml data.path=prompts.jsonl
  backoffLimit: 10  # each retry gets a new cluster, and resumes from the latest checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # that of the image
    authOptions: {mode: token}  # KubeRay makes the token, keeps it in a Secret, and gives it to the pods
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          terminationGracePeriodSeconds: &grace 900  # for an update and a save
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: your-read-write-many-claim}
            - name: shm  # for Ray's object store and NCCL. What it holds counts toward the pod's memory.
              emptyDir: {medium: Memory}
          containers:
            - name: head
              image: &image your-image-with-megatron-rl
              workingDir: /shared
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
              lifecycle: &save-first
                preStop:
                  exec:
                    command: [examples/kuberay/job.sh, stop]
              resources:
                limits: {cpu: "16", memory: 128Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: *grace
            volumes: *volumes
            containers:
              - name: worker
                image: *image
                workingDir: /shared
                env: *env
                volumeMounts: *mounts
                lifecycle: *save-first
                resources:  # add your cluster's InfiniBand or RoCE devices
                  limits: {cpu: "64", memory: 900Gi, nvidia.com/gpu: 8}
