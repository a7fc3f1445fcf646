"""A copy of the history in wandb. It never prompts, and no failure of it stops training.

Each job on a run folder adds a leg to one wandb run. A server cannot forget steps, so when it holds some that the run
has abandoned, the true history goes to a new wandb run.
"""

import json
import os
import re
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from farspan import console, store
from farspan.config.schema import WandbConfig
from farspan.errors import require
from farspan.train.history import History, Record

# Each of these makes wandb probe the machine, and with that a cloud's metadata service.
NO_PROBES = {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}


@dataclass
class State:
    """`wandb.json`."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    closed: dict[str, int] = field(default_factory=dict)  # each leg that ended in order, and its last step
    folder: str | None = None  # where the run lay. A copy of it must not write on the original's curve.
    project: str = "farspan"


class Dashboard:
    def __init__(self, config: WandbConfig, folder: Path) -> None:
        self.config, self.folder = config, folder
        self.run: Any = None
        self.state = State()
        self.known = 0  # the last step that wandb has
        self.pictures: dict[int, dict[str, Path]] = {}  # by step, in case this job's leg must be made again

    def open(self, settings: dict[str, Any], history: History, step: int, replay_differs: bool) -> None:
        """Go on after `step`, first sending the steps that wandb lacks.

        `replay_differs` says that the steps after it, if an earlier job took any, will now come out otherwise.
        """
        self.settings, self.history = settings, history
        if "disabled" not in (self.config.mode, os.environ.get("WANDB_MODE")):
            with self._guard():
                self._begin_leg(step, replay_differs)

    def log(self, record: Record, pictures: dict[str, Path] | None = None) -> None:
        """The record must be in the history already."""
        if pictures:
            self.pictures[record["step"]] = pictures
        self._attempt(lambda: self._send(record))

    def close(self, failed: bool) -> None:
        self._attempt(lambda: self._end_leg(failed))

    def _attempt(self, action: Callable[[], None]) -> None:
        """wandb works in a child process, which a launcher ends at Ctrl-C. So a failure gets one new start."""
        if not self.run:
            return
        import wandb

        with self._guard():
            try:
                action()
            except Exception:
                with suppress(Exception, SystemExit):  # it repeats the failure, or exits with the child's code
                    wandb.teardown()
                self._begin_leg(self.history.last_step(), replay_differs=False)
                action()

    def _begin_leg(self, step: int, replay_differs: bool) -> None:
        store.own_folder(self.folder, "wandb")
        self.state = self._resumed(step, replay_differs)
        self._save_state()
        self.run = self._start()
        self.run.define_metric("*", step_metric="step")
        if self.run.offline:
            self.known = max(self.state.closed.values(), default=0)
        else:
            self.known = self.run.summary.get("step", 0)
        for record in self.history.after(self.known):
            self._send(record)

    def _send(self, record: Record) -> None:
        import wandb

        step = record["step"]
        if step > self.known:
            images = {name: wandb.Image(str(path)) for name, path in self.pictures.get(step, {}).items()}
            self.run.log(record | images, step=step, commit=True)  # without `step`, each leg counts its rows from 0
            self.known = step

    def _end_leg(self, failed: bool) -> None:
        leg = Path(self.run.dir).parent.name
        self.run.finish(exit_code=int(failed))
        self.state.closed[leg] = self.known
        self._save_state()

    def _resumed(self, step: int, replay_differs: bool) -> State:
        """The state to go on with, once the legs that were cut short or ran ahead of `step` are dealt with."""
        state = self._load_state()
        state.closed = {leg: last for leg, last in state.closed.items() if last <= step}
        server_is_ahead = False
        legs = self.folder.glob(f"wandb/*run-*-{state.id}*")  # [offline-]run-TIME-ID
        for leg in sorted(legs, key=lambda leg: leg.name.removeprefix("offline-")):
            abandoned = leg.name not in state.closed
            if not leg.name.startswith("offline-"):
                server_is_ahead = abandoned
            elif abandoned:
                server_is_ahead |= any(leg.glob("*.wandb.synced"))
                shutil.rmtree(leg)  # what was true in it is sent again from the history

        folder = str(self.folder.resolve())
        project = self.config.project or os.environ.get("WANDB_PROJECT") or state.project
        moved = state.folder is not None and (state.folder, state.project) != (folder, project)
        if step == 0 or moved or (server_is_ahead and replay_differs):
            state = State()
        state.folder, state.project = folder, project
        return state

    def _load_state(self) -> State:
        path = store.own(self.folder / "wandb.json")
        if not path.exists():
            return State()
        state = State(**json.loads(path.read_bytes()))
        require(re.fullmatch("[0-9a-f]{12}", state.id), f"{path} holds no id that farspan made; remove it")
        return state

    def _save_state(self) -> None:
        store.replace_file(self.folder / "wandb.json", json.dumps(asdict(self.state)))

    def _start(self) -> Any:
        # wandb reads this before it knows the mode, and sends its own errors home even when it logs offline.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        def start(mode: Literal["online", "offline"], **more: bool) -> Any:
            return wandb.init(
                project=self.state.project,
                entity=self.config.entity,
                name=self.config.name or os.environ.get("WANDB_NAME") or self.folder.resolve().name,
                id=self.state.id,
                resume="allow",  # offline too, or `wandb sync` would not append this leg to the others
                dir=self.folder,
                config=self.settings,
                mode=mode,
                settings=wandb.Settings(
                    silent=True, console="off", use_dot_wandb=False, init_timeout=20, finish_timeout=60, **more
                ),
            )

        try:
            if self._may_go_online(wandb) and wandb.login(prompt=False, verify=False):
                run = start("online")
                console.say(f"wandb: {run.url}")
                return run
        except Exception as error:
            console.warn(f"wandb could not go online: {error}")
        legs = f"{shlex.quote(str(self.folder / 'wandb'))}/offline-run-*-{self.state.id}*"
        console.say(f"wandb: logging offline. To upload, run `wandb login`, then `wandb sync {legs}`")
        return start("offline", **NO_PROBES)

    def _may_go_online(self, wandb: Any) -> bool:
        if self.config.mode != "auto" or os.environ.get("WANDB_MODE", "online") != "online":
            return False
        # wandb takes its server from a file under the working directory, and would send it the user's key.
        if self.folder.samefile(".") and any(self.folder.glob("*wandb/settings")):
            return False
        return wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")  # as after `wandb offline`

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            console.warn(f"wandb failed ({error}). metrics.jsonl goes on, and wandb catches up at the next resume")
