#!/usr/bin/env bash
# DeepSeek-V3 on 16 nodes of 8 GPUs with 80 GB. Takes the options of launch.sh.
#SBATCH --nodes=16 --gpus-per-node=8 --exclusive --mem=0
#SBATCH --time=24:00:00 --signal=B:USR1@3000 --requeue --open-mode=append
script=$0 # sbatch runs a copy, and knows where the original is
[[ -e ${0%.sh}.yaml ]] || script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o | sed -E 's/\.sh .*/.sh/; q')
exec "$(dirname "$script")/launch.sh" "${script%.sh}.yaml" "$@"
