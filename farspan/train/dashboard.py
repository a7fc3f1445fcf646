"""A copy of the history in wandb: one run across resumes. It never prompts, and no failure of it stops training."""

import json
import os
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from farspan import console, store
from farspan.config.schema import WandbConfig
from farspan.train.history import History, Record


class Dashboard:
    def __init__(self, config: WandbConfig, folder: Path) -> None:
        self.config, self.folder = config, folder
        self.run: Any = None
        self.state: dict[str, Any] = {}
        self.known = 0  # the last step that wandb has

    def open(self, settings: dict[str, Any], history: History, step: int, replay_differs: bool) -> None:
        """Go on after `step`, first sending the steps that a killed run lost from wandb's buffers."""
        if "disabled" in (self.config.mode, os.environ.get("WANDB_MODE")):
            return
        with self._guard():
            path = self.folder / "wandb.json"
            # `closed` maps each offline folder that was closed cleanly to its last step.
            self.state = json.loads(path.read_bytes()) if path.exists() else {"id": uuid.uuid4().hex[:12], "closed": {}}
            self.state["closed"] = {name: last for name, last in self.state["closed"].items() if last <= step}
            store.replace_file(path, json.dumps(self.state))
            for part in self.folder.glob(f"wandb/offline-run-*-{self.state['id']}*"):
                if part.name not in self.state["closed"]:  # cut short, or ahead of the checkpoint: made again below
                    shutil.rmtree(part)
            self.run = self._start(settings)
            self.run.define_metric("*", step_metric="step")
            self.known = max([*self.state["closed"].values(), self.run.summary.get("step", 0)])
            if replay_differs:  # the server keeps the abandoned steps, so at least show what replaced them
                self.known = min(self.known, step)
            for record in history.after(self.known):
                self.log(record)

    def _start(self, settings: dict[str, Any]) -> Any:
        import wandb

        def start(mode: Literal["online", "offline"]) -> Any:
            return wandb.init(
                project=self.config.project,
                entity=self.config.entity,
                name=self.config.name or self.folder.resolve().name,
                id=self.state["id"],
                resume="allow" if mode == "online" else None,
                dir=self.folder,
                config=settings,
                mode=mode,
                settings=wandb.Settings(silent=True, console="off", init_timeout=20, finish_timeout=60),
            )

        wanted = self.config.mode == "auto" and os.environ.get("WANDB_MODE", "online") == "online"
        try:
            if wanted and wandb.login(prompt=False, verify=False):
                run = start("online")
                console.say(f"wandb: {run.url}")
                return run
        except Exception as error:
            console.warn(f"wandb could not go online: {error}")
        parts = f"{shlex.quote(str(self.folder / 'wandb'))}/offline-run-*"
        console.say(f"wandb: logging offline. To upload, run `wandb login`, then `wandb sync {parts}`")
        return start("offline")

    def log(self, record: Record, pictures: dict[str, Path] | None = None) -> None:
        if self.run and record["step"] > self.known:
            with self._guard():
                import wandb

                self.run.log(record | {name: wandb.Image(str(path)) for name, path in (pictures or {}).items()})
                self.known = record["step"]

    def close(self) -> None:
        if self.run:
            with self._guard():
                part, offline = Path(self.run.dir).parent.name, self.run.offline
                self.run.finish()
                if offline:
                    self.state["closed"][part] = self.known
                    store.replace_file(self.folder / "wandb.json", json.dumps(self.state))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            console.warn(f"wandb failed ({error}). metrics.jsonl goes on, and wandb catches up at the next resume")
