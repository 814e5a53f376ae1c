#!/usr/bin/env bash
# Qwen3-235B-A22B into Qwen3-30B-A3B on 8 nodes of 8 GPUs with 80 GB. Takes the options of launch.sh.
exec "$(dirname "$0")/launch.sh" "${0%.sh}.yaml" "$@"
