"""A run's checkpoints, which only a run with the same settings resumes."""

import json
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

_RECORD = "settings.json"


def started(folder: Path) -> datetime:
    """When the run in `folder` began, or now if there is none."""
    saved = json.loads((folder / _RECORD).read_text()) if (folder / _RECORD).exists() else {}
    return datetime.fromisoformat(saved["started"]) if "started" in saved else datetime.now()


class Checkpoints:
    def __init__(self, folder: Path, settings: dict[str, Any], started: datetime) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        latest_two = ocp.checkpoint_managers.LatestN(2)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=latest_two, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        self.steps_done = self._manager.latest_step() or 0
        record = folder / _RECORD
        if not self.steps_done:
            own = {"run": uuid.uuid4().hex[:8], "started": started.isoformat()}
            record.write_text(json.dumps(settings | own, indent=2))
        saved = json.loads(record.read_text())
        if changed := [f"{k}={saved.get(k)}" for k, x in settings.items() if saved.get(k) != x]:
            raise SystemExit(
                f"{folder} holds a run with {' and '.join(changed)}. Give the same arguments to "
                "resume it, or another --output to start anew."
            )
        self.run = saved.get("run")  # tells its exports from those of any other

    def restore(self, like: Any) -> Any:
        return self._manager.restore(self.steps_done, args=ocp.args.StandardRestore(like))

    def save(self, steps_done: int, tree: Any) -> None:
        self._manager.save(steps_done, args=ocp.args.StandardSave(tree))
        self._manager.wait_until_finished()
