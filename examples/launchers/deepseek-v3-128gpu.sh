#!/usr/bin/env bash
# DeepSeek-V3 on 16 nodes of 8 GPUs with 80 GB, beside running samplers. Takes the options of launch.sh.
exec "$(dirname "$0")/launch.sh" "${0%.sh}.yaml" "$@"
