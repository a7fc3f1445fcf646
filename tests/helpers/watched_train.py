"""train.py, with a save that outlasts the launcher's patience, and a record of what each rank was given."""

import json
import os
import sys
import time
from pathlib import Path

from torch.distributed import distributed_c10d as c10d  # noqa: TID251

from farspan import store
from farspan.cli.train import train

launcher, publish = os.getppid(), store.publish


def publish_late(*arguments, **options):
    while os.getppid() == launcher:
        time.sleep(0.05)
    timeouts = [group._get_backend(group._device_types[0]).options._timeout for group in c10d._world.pg_map]
    facts = {"cards": os.environ["CUDA_VISIBLE_DEVICES"], "least timeout": min(timeouts).total_seconds()}
    Path(os.environ["FACTS"]).write_text(json.dumps(facts))
    return publish(*arguments, **options)


if __name__ == "__main__":
    store.publish = publish_late
    c10d._object_to_tensor = lambda *_: sys.exit("a rank tried to send a pickle")
    train()
