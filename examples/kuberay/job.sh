#!/usr/bin/env bash
# The entrypoint and the preStop hook of rayjob.yaml. Kubernetes signals a pod's first process, which is Ray's and not
# the trainer, so the pods tell each other through their shared working directory.
#
# job.sh train CONFIG.yaml [key=value ...]   trains, until the run ends or a pod is about to stop
# job.sh stop                                has the trainer save and exit, and returns once it has
set -euo pipefail

state=.kuberay/${RAY_CLUSTER_NAME:?KubeRay sets this variable in each pod} # a retry has a new cluster
mkdir -p "$state"
exec {lock}>>"$state/lock"

case ${1-} in
    train)
        flock "$lock"
        megatron-rl "$@" {lock}>&- &
        trainer=$!
        while kill -0 "$trainer" 2>/dev/null && [[ ! -e $state/stop ]]; do sleep 1; done
        kill -USR1 "$trainer" 2>/dev/null || true # its status is then not 0, so KubeRay retries the job
        wait "$trainer"
        ;;
    stop)
        touch "$state/stop"
        flock "$lock"
        ;;
    *)
        echo "usage: job.sh train CONFIG.yaml [key=value ...] | job.sh stop" >&2
        false
        ;;
esac
