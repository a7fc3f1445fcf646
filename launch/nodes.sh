#!/usr/bin/env bash
# Several nodes:  launch/nodes.sh HOSTFILE CONFIG [key=value ...]
# HOSTFILE has a line `HOST slots=GPUS` for each node. All nodes need the same installation, and one disk for run.dir.
# Run it once on the first node, which reaches the others through ssh; or, with no ssh, on every node with its
# NODE_RANK (0, 1, ...) set. FARSPAN_COMMAND=verify runs that command in place of train.
set -euo pipefail
hostfile=${1:?usage: nodes.sh HOSTFILE CONFIG [key=value ...]}
shift
names=$(awk '$1 !~ /^#/ && NF {printf "%s ", $1}' "$hostfile")
read -ra hosts <<<"$names"
read -ra subcommand <<<"${FARSPAN_COMMAND:-train}"
job=(--quiet --no_ssh --master_addr "${MASTER_ADDR:-${hosts[0]:?$hostfile names no host}}"
    --master_port "${MASTER_PORT:-29500}" --module farspan "${subcommand[@]}" "$@")
forwarded='^(NCCL_|GLOO_|UCX_|FI_|HF_|WANDB_|TORCH|PYTORCH_|TRITON_|OMP_|PYTHON)|^(PATH|LD_LIBRARY_PATH|CC|CXX)$'

# The script that another node runs. DeepSpeed's own way there, pdsh, lets a shell expand the arguments, and puts
# variables on a command line, where any user can read a token. This is quoted, and travels on ssh's standard input.
script_for() {
    echo 'set -e'
    for name in $(compgen -e | grep -E "$forwarded"); do
        printf 'export %s=%q\n' "$name" "${!name}"
    done
    printf 'cd %q\n' "$PWD"
    echo 'hostfile=$(mktemp); trap '\''rm -f "$hostfile"'\'' EXIT'
    printf 'echo %q >"$hostfile"\n' "$(<"$hostfile")"
    printf 'deepspeed --hostfile "$hostfile" --node_rank %d' "$1"
    printf ' %q' "${job[@]}"
    echo ' </dev/null'
}

if [[ -z ${NODE_RANK:-} ]]; then
    for ((node = 1; node < ${#hosts[@]}; node++)); do
        # If that node fails, end this one too: it might wait an hour for a node that never started.
        { script_for "$node" | ssh -o BatchMode=yes -- "${hosts[node]}" bash -s || kill $$ 2>/dev/null; } &
    done
fi
# A request to stop this node reaches the others through the ranks.
exec deepspeed --hostfile "$hostfile" --node_rank "${NODE_RANK:-0}" "${job[@]}"
