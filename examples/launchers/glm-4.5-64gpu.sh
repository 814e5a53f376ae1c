#!/usr/bin/env bash
# GLM-4.5 on 8 nodes of 8 H200s: a sampler must fit in one node. Takes the options of launch.sh.
exec "$(dirname "$0")/launch.sh" "${0%.sh}.yaml" --gpu-gib 139 "$@"
