#!/usr/bin/env bash
# Tests, tunes and times the GPU path on this machine, offline, in parts that each end within 9 minutes.
#
#   launch/gpu_check.sh [--config RECIPE] [--data PATH] [--out FOLDER] [--minutes N] [--cpu] [PART ...]
#
# It uses $PYTHON, else the checkout's .venv, else python3. See docs/gpu.md.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
if [[ -z "${PYTHON:-}" && -x "$root/.venv/bin/python" ]]; then
    PYTHON="$root/.venv/bin/python"
fi
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
export HF_HUB_OFFLINE=1 WANDB_MODE=offline WANDB_ERROR_REPORTING=false
exec "${PYTHON:-python3}" -m benchmarks.gpu "$@"
