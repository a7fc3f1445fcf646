#!/usr/bin/env bash
# One node, every GPU (or RANKS of them, or RANKS CPU ranks):  launch/node.sh CONFIG [key=value ...]
set -euo pipefail
exec deepspeed --quiet --hostfile /dev/null ${RANKS:+--num_gpus "$RANKS"} --master_port "${MASTER_PORT:-29500}" \
    --module farspan.train "$@"
