"""Storing a run's policy in the registry as it learns.

A version is a folder `<name>/<version>/` with `model.ckpt`, which has no optimiser, and
`metadata.json`, which is format 1. It is written under a hidden name and then renamed to the next
free number, so readers never see half a version, and writers need no lock. A killed writer may
leave a `.draft-*` folder, which can be deleted. A name may follow its registry's folder, as in
`/shared/models/pole@3`. As a wandb artifact, a version has the alias `version-<number>`.
"""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from voltrl.evaluation.metrics import without_nan
from voltrl.learning.algorithm import Algorithm
from voltrl.migrations import current_format
from voltrl.runs.files import once_free, replacing
from voltrl.runs.folder import RunFolder, library_versions
from voltrl.settings import SetupError
from voltrl.settings.run import RegistrySettings
from voltrl.utils import references
from voltrl.utils.references import MODEL_FILE, registry_folder, versions_of


class Publish(Callback):
    """Adds a version of the policy to the registry at an interval and at the end."""

    def __init__(self, settings: RegistrySettings, run: RunFolder) -> None:
        assert settings.name is not None
        self._settings, self._run = settings, run
        self._model = registry_folder(settings.dir) / settings.name
        self._updates = 0
        try:
            self._model.mkdir(parents=True, exist_ok=True)
            if not os.access(self._model, os.W_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self._model}: {error.strerror}. Choose another registry.dir."
            ) from error
        # A continued run goes again through the updates that followed its last checkpoint.
        self._stored = set()
        for number in versions_of(self._model) if run.last_checkpoint.exists() else ():
            with suppress(SetupError):
                found = references.read_metadata(self._model / str(number))
                if found.get("run_id") == run.run_id:
                    self._stored.add((found["updates"], found["final"]))

    def on_train_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._updates = algorithm.version

    def on_train_batch_end(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        before, self._updates = self._updates, algorithm.version
        every = self._settings.every_updates
        if every and self._updates // every > before // every and not trainer.should_stop:
            self._store(trainer, final=False)

    def on_train_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._store(trainer, final=True)

    def _store(self, trainer: Trainer, final: bool) -> None:
        algorithm = cast(Algorithm, trainer.lightning_module)
        if not trainer.is_global_zero or (algorithm.version, final) in self._stored:
            return
        with drafting(self._model) as draft:
            checkpoint = {"state_dict": algorithm.state_dict(), "voltrl": algorithm.describe()}
            with replacing(draft / MODEL_FILE, binary=True) as file:
                torch.save(checkpoint, file)
            metadata = self._metadata(algorithm, final)
            with replacing(draft / references.METADATA_FILE) as file:
                print(json.dumps(metadata, indent=2), file=file)
            version = publish(draft)
        for logger in trainer.loggers:
            if self._settings.artifacts and isinstance(logger, WandbLogger):
                from wandb import Artifact

                del metadata["config"]
                artifact = Artifact(self._model.name, "model", metadata=metadata)
                artifact.add_dir(str(version))
                logger.experiment.log_artifact(artifact, aliases=[f"version-{version.name}"])

    def _metadata(self, algorithm: Algorithm, final: bool) -> dict[str, Any]:
        progress = algorithm.progress
        return without_nan(
            {
                "format": current_format("registry"),
                "created": datetime.now(UTC).isoformat(timespec="seconds"),
                "final": final,
                "algorithm": type(algorithm).__name__,
                "environment": algorithm.env_data.env.id or algorithm.env_data.env.family,
                "label": algorithm.policy.env_spec.label,
                "env_steps": progress.env_steps,
                "updates": progress.updates,
                "eval_score": progress.eval_score,
                "eval_env_steps": progress.eval_env_steps,
                "run_dir": str(self._run.path.absolute()),
                "run_id": self._run.run_id,
                "versions": library_versions(),
                "config": self._run.config,
            }
        )


@contextmanager
def drafting(model: Path) -> Iterator[Path]:
    """A folder to put a version's files in. Readers never see it, and it is gone afterwards."""
    draft = model / f".draft-{uuid.uuid4().hex}"
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path) -> Path:
    """Make a draft the next version. It needs no lock, as no rename replaces a full folder."""
    number = max(versions_of(draft.parent), default=0)
    while True:
        number += 1
        try:
            return once_free(draft.rename, draft.with_name(str(number)))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
