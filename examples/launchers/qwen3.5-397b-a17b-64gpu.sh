#!/usr/bin/env bash
# Qwen3.5-397B-A17B on 8 nodes of 8 H200s: a sampler must fit in one node. Takes the options of launch.sh.
exec "$(dirname "$0")/launch.sh" "${0%.sh}.yaml" --gpu-gib 139 "$@"
