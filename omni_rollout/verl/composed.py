"""A Hydra callback that hands `rehearse` a trainer's config. A script may print anything around `--cfg job`."""

import sys
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf


class SaveConfig(Callback):
    def __init__(self, path: str, then_exit: bool) -> None:
        self._path, self._then_exit = path, then_exit

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        OmegaConf.save(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]), self._path)
        if self._then_exit:
            sys.exit(0)
