"""Imported for its effect on the environment."""

import os
from pathlib import Path

# Keep wandb and the ranks on this machine, and give each of the parallel test workers one core.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_META="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    WANDB__STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
)
_paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of those processes would compile farspan afresh
