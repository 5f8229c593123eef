"""Minari's data sets, through Minari itself."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.envs import masks, spaces
from voltrl.envs.env_spec import AgentGroup
from voltrl.replay.datasets.files import h5_arrays
from voltrl.replay.datasets.recording import Block, Recording, map_arrays
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.errors import missing_extra
from voltrl.utils.reading import read_json

try:
    import minari
    from minari.storage import get_dataset_path
except ModuleNotFoundError as error:
    raise missing_extra("A Minari data set", "datasets") from error


class MinariRecording(Recording):
    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self._dataset = name, dataset
        self.steps, self.cut_offs = int(dataset.total_steps), int(dataset.total_episodes)
        if not self.steps:
            raise self.error("it has no steps. Name another.")

    def group(self) -> AgentGroup:
        seen, action = self._dataset.observation_space, self._dataset.action_space
        masked = masks.shows_mask(seen, action) or next(self.blocks()).masks is not None
        return AgentGroup(spaces.learnable(seen, EnvSettings.max_items), action, masked=masked)

    def blocks(self) -> Iterator[Block]:
        for episode in self._dataset.iterate_episodes():
            if not len(episode.rewards):
                continue
            terminated = np.asarray(episode.terminations, bool).ravel()
            ends = terminated.copy()
            ends[-1] = True
            seen = map_arrays(np.asarray, episode.observations)
            shown = {"seen": seen, "masks": (episode.infos or {}).get("action_mask")}
            shown = {key: part for key, part in shown.items() if part is not None}
            now, after = (map_arrays(itemgetter(x), shown) for x in (slice(-1), slice(1, None)))
            last = map_arrays(itemgetter(ends), after)
            yield Block(
                now["seen"],
                episode.actions,
                episode.rewards,
                terminated,
                ends,
                now.get("masks"),
                last["seen"],
                last.get("masks"),
                partial("episode {}, step {:,}".format, episode.id),
            )


def open_minari(name: str) -> MinariRecording:
    """The data set in a folder, or the one with this id among those that Minari has stored."""
    if not (folder := Path(name).expanduser()).is_dir():
        folder = get_dataset_path(name)
    data = next((x for x in (folder / "data", folder) if (x / "metadata.json").is_file()), None)
    if data is None:
        raise SetupError(
            f"dataset={name}: there is no Minari data set at {folder}. Name the folder that holds "
            f"data/metadata.json. If this is a public set's id, run: minari download {name}"
        )
    metadata = read_json(data / "metadata.json")
    if not (isinstance(metadata, dict) and {"observation_space", "action_space"} <= {*metadata}):
        raise SetupError(
            f"dataset={name} does not store its spaces, so Minari would run code that it names. "
            "If you trust it, pass minari.load_dataset's result to voltrl.train."
        )
    if (file := data / "main_data.hdf5").is_file():
        # Opening it refuses links to other files.
        with h5_arrays(file):
            pass
    return MinariRecording(name, minari.MinariDataset(data))
