"""Run by the launcher: a launch takes seconds, so one group of ranks verifies many cases."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

from tiny import tiny_config

from farspan.model.cache import Cache
from farspan.parallel import ranks
from farspan.parallel.exchange import Exchange
from farspan.train.engine import Engine
from farspan.verify import verify

backward, receive = Engine.backward, Exchange.receive
VARIANTS = {
    "factor": mock.patch.object(Engine, "backward", lambda self, loss, last: backward(self, loss / 2, last)),
    "halo": mock.patch.object(Exchange, "receive", lambda self: tuple(0 * x for x in receive(self))),
    # As in a real model: many buckets and groups, and matrices that are larger than either.
    "buckets": mock.patch("farspan.kernels.sizes.bucket", lambda *_: 10_000),
    "offloaded": mock.patch.object(Cache, "_with_later_gradient", lambda self, layer, chunk, gradient: gradient),
    # As on a device with no memory to spare: attention is computed again wherever it is needed again.
    "tight": mock.patch("farspan.plan.budget.SPENDABLE", 0),
    "none": mock.patch.dict({}),
}


def distilled(config):
    """`verify` makes its own teacher, so none is named."""
    return replace(config, train=replace(config.train, distill=0.5))


if __name__ == "__main__":
    path, results = Path(sys.argv[-1]), {}
    for case in json.loads(path.read_text()):
        overrides = [word.replace("FOLDER", str(path.parent / "keys")) for word in case.split() if "=" in word]
        with VARIANTS[next((word for word in case.split() if word in VARIANTS), "none")]:
            results[case] = verify(
                [distilled(tiny_config(*overrides)) if "distilled" in case else tiny_config(*overrides)]
            )
    if ranks.layout(1).rank == 0:
        path.with_suffix(".out").write_text(json.dumps(results))
