"""Trying a reward on one sample. It runs in a process of its own, so that its model leaves the device afterwards."""

import asyncio
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from omni_rollout.api.outputs import DiffusionOutput
from omni_rollout.base.errors import RolloutError
from omni_rollout.files.rows import PromptRow
from omni_rollout.tuning.reward import Reward, RewardOptions


def try_reward(options: RewardOptions, row: PromptRow, sample: DiffusionOutput) -> None:
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as fault:
        # In a session of its own, it gets no Ctrl-C, and `run` ends it.
        command, sent = [sys.executable, "-m", __name__, fault.name], pickle.dumps((options, row, sample))
        status = subprocess.run(command, input=sent, start_new_session=True).returncode
        if status:
            cause = fault.read() or f"{options.name} ended its process with status {status}"
            raise RolloutError(f"on the first sample, {cause}. No more were made")


def _score(fault: Path) -> None:
    options, row, sample = pickle.load(sys.stdin.buffer)
    try:
        with asyncio.Runner() as runner:
            Reward.load(options).of(row, sample, runner)
    except RolloutError as error:
        fault.write_text(str(error), encoding="utf-8")
        sys.exit(1)


if __name__ == "__main__":
    _score(Path(sys.argv[1]))
