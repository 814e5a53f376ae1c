#!/usr/bin/env bash
# Plan a run, start a Ray cluster for it, train, and stop that cluster. See docs/cluster.md.
set -euo pipefail

usage="usage: launch.sh CONFIG.yaml [--hosts FIRST,SECOND,...] [--gpus-per-node N] [--gpu-gib N] [--host-gib N] [--dry-run] [key=value ...]"
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
start_seconds=300
forwarded='^(PATH|PYTHONPATH|LD_LIBRARY_PATH|CUDA_HOME|(RAY|NCCL|GLOO|NVSHMEM|NVTE|FI|UCX|OMP|HF|TORCH|PYTORCH|SGLANG)_.*)$'
placeholder=/set/data.path/to/your/prompts.jsonl

die() {
    echo "launch.sh: $*" >&2
    exit 2
}

# Slurm sends SIGUSR1 ahead of the time limit. A job that never gets to train must not requeue itself for ever.
too_late() {
    echo "launch.sh: The time limit is near, and training has not begun. Ask for a longer --time." >&2
    exit 1
}
trap too_late USR1

# Prints its arguments as one line that bash reads as those same words.
quoted() {
    local word words=()
    for word; do
        if [[ $word =~ ^[A-Za-z0-9_./:=,@%+-]+$ ]]; then words+=("$word"); else words+=("${word@Q}"); fi
    done
    printf '%s\n' "${words[*]}"
}

# The same for a reader, with the users and passwords of URLs, and any keys, left out.
shown() {
    local words
    mapfile -d '' words < <(printf '%s\0' "$@" | sed -zE \
        -e 's#://[^/@[:space:]]*(:([^/[:space:]]|/[^/[:space:]])*)?@#://***@#g' \
        -e "/urls/ s#([][,='\" ])[^][,='\" /]+:[^][,'\" /]*@#\1***@#g" \
        -e "s#((api[_-]?key|[_-]password|[?&](token|key|password))['\"]? *(=|:) *)(\"[^\"]*\"|'[^']*'|[^],}'\"]*)#\1***#gI")
    quoted "${words[@]}"
}

(($#)) && [[ $1 != -* ]] || die "$usage"
config=$1
shift
hosts=() hardware=() overrides=() dry_run=false transport=ssh
while (($#)); do
    case $1 in
        --hosts | --gpus-per-node | --gpu-gib | --host-gib)
            [[ -n ${2-} ]] || die "$1 needs a value."
            if [[ $1 == --hosts ]]; then IFS=, read -ra hosts <<<"$2"; else hardware+=("$1" "$2"); fi
            shift
            ;;
        --dry-run) dry_run=true ;;
        [!-]*=*) overrides+=("$1") ;;
        *) die "$(shown "$1") is not an option. $usage" ;;
    esac
    shift
done

if ((${#hosts[@]} == 0)) && [[ -n ${SLURM_JOB_NODELIST-} ]]; then
    names=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
    # The head is the node that runs this script, which need not be the first.
    mapfile -t hosts < <(grep -xF "${SLURMD_NODENAME-}" <<<"$names" || true; grep -vxF "${SLURMD_NODENAME-}" <<<"$names")
    transport=srun
fi
nodes=(--nodes "${#hosts[@]}")
if ((${#hosts[@]} == 0)); then
    hosts=(localhost) nodes=(--nodes 1)
    if $dry_run; then nodes=(); fi # so that any job can be tried on a laptop
fi
for host in "${hosts[@]}"; do
    [[ $host =~ ^[[:alnum:]][[:alnum:]._-]*$ ]] || die "$(shown "$host") is not a host name or an IPv4 address."
    [[ $host == localhost || $(printf '%s\n' "${hosts[@]}" | grep -cxF "$host") == 1 ]] || die "$host is listed twice."
done
command -v megatron-rl >/dev/null || die "megatron-rl is not on PATH. Activate the environment that has it."
python=$(command -v python) || die "python is not on PATH. Activate the environment that has megatron-rl."

# Sets `command` to what runs the other arguments on the host that the first one names.
on_host() {
    command=("${@:2}")
    if [[ $transport == srun ]]; then
        command=(srun --nodes=1 --ntasks=1 --nodelist="$1" --cpu-bind=none "${command[@]}")
    elif [[ $1 != localhost ]]; then
        command=(ssh -T -o BatchMode=yes "$1" "cd $(quoted "$PWD") && exec $(quoted "${command[@]}")")
    fi
}

# Prints the GiB of the host with the least memory, or what Slurm has granted on a node if that is less.
least_memory() {
    local host
    {
        cat /proc/meminfo
        for host in "${hosts[@]:1}"; do
            on_host "$host" cat /proc/meminfo
            "${command[@]}" </dev/null || die "No command can be run on $host."
        done
        if [[ -n ${SLURM_JOB_ID-} ]]; then scontrol --details show job "$job"; fi
    } | awk '
        $1 == "MemTotal:" { mib = $2 / 1024 }
        $1 ~ /^Nodes=/ && $3 ~ /^Mem=[1-9]/ { mib = substr($3, 5) + 0 }
        mib && (!least || mib < least) { least = mib }
        END { print int(least / 1024) }'
}

# The id of one task of an array is also that of the whole array.
job=${SLURM_JOB_ID-}
if [[ -n ${SLURM_ARRAY_TASK_ID-} ]]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi

lacks_data=false
if grep -qsE "^[^#]*$placeholder" "$config"; then lacks_data=true; fi
for override in "${overrides[@]}"; do
    if [[ $override == data.path=* || $override == data=*path* ]]; then lacks_data=false; fi
done
if $lacks_data && ! $dry_run; then die "$(shown "$config") names no prompts. Add data.path=YOUR_PROMPTS."; fi

if ! $dry_run && [[ " ${hardware[*]} " != *" --host-gib "* ]]; then
    host_gib=$(least_memory)
    hardware+=(--host-gib "$host_gib")
fi
megatron-rl plan "$config" "${nodes[@]}" "${hardware[@]}" "${overrides[@]}"

if $dry_run; then
    printf '\nA real run would do this:\n'
    echo "  $(shown "$python" "$here/node.py" head FOLDER "${hosts[@]}")"
    for host in "${hosts[@]:1}"; do
        on_host "$host" "$python" "$here/node.py" join HEAD_ADDRESS
        echo "  $(shown "${command[@]}")"
    done
    echo "  RAY_ADDRESS=HEAD_ADDRESS $(shown megatron-rl train "$config" "${overrides[@]}")"
    if $lacks_data; then echo "It also needs data.path=YOUR_PROMPTS."; fi
    exit
fi

# Each node reads a pipe that only this script holds open. However the script ends, the nodes then stop themselves.
pids=() pipes=() trainer=
folder=$(mktemp -d)

close_pipes() {
    local pipe
    for pipe in "${pipes[@]}"; do exec {pipe}>&-; done
}

# At once, so that the trainer takes this and a scheduler's own signal to it for one request.
pass_on() {
    [[ -z $trainer ]] || kill "-$1" "$trainer" 2>/dev/null || true
    interrupted=true
}

wait_for_trainer() {
    interrupted=true
    trap 'pass_on TERM' INT TERM
    trap 'pass_on USR1' USR1
    while $interrupted; do
        interrupted=false status=0
        wait "$trainer" || status=$?
    done
    trainer=
    return "$status"
}

stop() {
    if [[ -n $trainer ]]; then
        pass_on TERM
        wait_for_trainer || true
    fi
    trap '' INT TERM USR1
    close_pipes
    for _ in {1..150}; do
        [[ -n $(jobs -pr) ]] || break
        sleep 0.2
    done
    for pid in $(jobs -pr); do kill -KILL "$pid" 2>/dev/null || true; done
    rm -r "$folder"
}
trap stop EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

start_node() {
    local fifo=$folder/node-${#pids[@]} pipe name
    mkfifo "$fifo"
    (trap '' TERM && close_pipes && exec "$@") <"$fifo" & # ssh too must last until the trainer has saved
    pids+=($!)
    exec {pipe}>"$fifo"
    pipes+=("$pipe")
    (
        for name in $(compgen -e | grep -E "$forwarded"); do printf '%s=%s\0' "$name" "${!name}"; done
        printf '\0'
    ) >&"$pipe" || true # a node that has already failed is reported by `await`
}

await() {
    local deadline=$((SECONDS + start_seconds)) index
    until [[ -s $folder/$1 ]]; do
        for index in "${!pids[@]}"; do
            kill -0 "${pids[index]}" 2>/dev/null || die "The Ray node on ${hosts[index]} did not start."
        done
        ((SECONDS < deadline)) || die "The Ray nodes were not all up after $start_seconds s."
        sleep 0.2
    done
}

# Ray runs the code of whoever reaches its ports, unless it asks for a token. This one is for this run alone.
unset RAY_ADDRESS
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# torch 2.15's new NCCL backend makes every group's communicator at once, and a rank never uses many of them.
export TORCH_DIST_USE_NCCL2=${TORCH_DIST_USE_NCCL2-0}

set -m # a process group for each, so that Ctrl-C reaches only this script, which stops them in order
start_node "$python" "$here/node.py" head "$folder" "${hosts[@]}"
set +m
await address
address=$(<"$folder/address")
set -m
for host in "${hosts[@]:1}"; do
    on_host "$host" "$python" "$here/node.py" join "$address"
    start_node "${command[@]}"
done
set +m
await ready
echo "Ray is up on ${#hosts[@]} nodes, with its head at $address."

export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # or Ray would guess the machine's address, and swap 127.0.0.1 for it
(close_pipes && RAY_ADDRESS=$address exec megatron-rl train "$config" "${overrides[@]}") &
trainer=$!
if ! wait_for_trainer; then
    if ((status == 75)) && [[ -n $job ]]; then # it has made progress, and saved it
        trap '' TERM
        echo "Asking Slurm to requeue job $job."
        # Without Incomplete, this would also bring back a job that has been cancelled in the meantime.
        scontrol requeue Incomplete "$job" || echo "launch.sh: The job was not requeued. Submit it again to resume." >&2
    elif ((status == 138)); then
        echo "launch.sh: The run was still starting, or has no checkpoint section, so it is not requeued." >&2
    fi
    exit "$status"
fi
