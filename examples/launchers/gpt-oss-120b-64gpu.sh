#!/usr/bin/env bash
# gpt-oss-120b on 8 nodes of 8 GPUs with 80 GB. Takes the options of launch.sh.
exec "$(dirname "$0")/launch.sh" "${0%.sh}.yaml" "$@"
