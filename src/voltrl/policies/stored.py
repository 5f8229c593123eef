"""Reading checkpoints, without Lightning and without running code from them."""

import errno
import os
import zipfile
import zlib
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import torch

from voltrl.envs.env_spec import EnvSpec
from voltrl.plugins import is_installed
from voltrl.policies.network import ActorCritic, Network
from voltrl.policies.policy import Policy, has_bfloat16
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.policy import FixedScalePolicySettings
from voltrl.utils.errors import unreadable
from voltrl.utils.imports import import_class
from voltrl.utils.memory import out_of_memory
from voltrl.utils.reading import upgraded
from voltrl.utils.references import locate
from voltrl.utils.trust import Trust, require_trust

LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")
CHECKPOINT_IN_ARCHIVE = "policy.ckpt"
THIS_ARCHIVE = "<archive>"
"""In the environment's settings within a zip archive, this stands for the archive's own path."""
_LARGEST_IN_ARCHIVE_MB = 2048

Checkpoint = dict[str, Any]


def load(run: str | os.PathLike[str], trust: bool = False) -> Policy:
    """The policy in a checkpoint or a zip archive, or the latest in a run folder, on the CPU.

    Args:
        run: the file or the folder, or a registry's `name@version`.
        trust: allow importing the class of an encoder or a network that is in no installed plugin.
    """
    return policy_from(read_checkpoint(run), bool(trust))


def read_checkpoint(run: str | os.PathLike[str]) -> Checkpoint:
    path = locate(run)
    if path.is_dir():
        path /= LAST_CHECKPOINT
    if not path.is_file():
        raise SetupError(
            f"There is no checkpoint at {path}. Name a .ckpt file, or a run folder such as "
            "lightning_logs/NAME/version_0."
        )
    packed = _unpack(path) if path.suffix.lower() == ".zip" else None
    checkpoint = read_safely(path, "Use another of the run's checkpoints.", packed)
    if not isinstance(checkpoint, dict) or "voltrl" not in checkpoint:
        raise SetupError(f"{path} was not written by voltrl. Name one of a run's .ckpt files.")
    upgraded("checkpoint", checkpoint, path)
    # A policy that learned from recorded data has no environment.
    settings = env["init_args"] if (env := checkpoint["voltrl"]["env"]) else {}
    for name, value in settings.items():
        if packed and isinstance(value, str):
            settings[name] = value.replace(THIS_ARCHIVE, str(path.absolute()))
    return checkpoint


def _unpack(path: Path) -> BytesIO:
    try:
        with _opened(path) as file, zipfile.ZipFile(file) as archive:
            if archive.getinfo(CHECKPOINT_IN_ARCHIVE).file_size <= _LARGEST_IN_ARCHIVE_MB * 2**20:
                return BytesIO(archive.read(CHECKPOINT_IN_ARCHIVE))
    except (KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise SetupError(
            f"{path} is damaged, or is not voltrl's archive ({error}). Make it again."
        ) from error
    raise SetupError(f"The policy in {path} is past {_LARGEST_IN_ARCHIVE_MB} MB. Name its run.")


def read_safely(path: Path, fix: str, content: BytesIO | None = None) -> Any:
    with content or _opened(path) as file:
        try:
            # torch writes checksums but does not read them, and would load a flipped bit.
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises a dozen kinds on bytes of others.
            if refusal := out_of_memory(error, "what else is running"):
                raise refusal from error
            # Damage can lead to a seek that is out of range, but to no other fault of the system.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise unreadable(path, error) from error
            raise SetupError(
                f"{path} cannot be read ({type(error).__name__}): it is damaged, is not a "
                f"checkpoint, or holds objects that would run code. {fix}"
            ) from error


def _opened(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from error


def policy_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    weights = checkpoint["state_dict"].items()
    return {k.removeprefix("policy."): v for k, v in weights if k.startswith("policy.")}


def stored_policy_settings(description: dict[str, Any]) -> PolicySettings:
    cls = PolicySettings if description["rescale_inputs"] else FixedScalePolicySettings
    return cls(**description["settings"])


def user_code(description: dict[str, Any]) -> list[str]:
    """The classes that building this policy would import, outside voltrl and its plugins."""
    settings, network = stored_policy_settings(description), description.get("network")
    own_network = [network] if network and not is_installed(network) else []
    return [settings.encoder] * settings.has_own_encoder + own_network


def policy_from(checkpoint: Checkpoint, trust: Trust = False) -> Policy:
    for path in user_code(checkpoint["voltrl"]["policy"]):
        require_trust(path, trust)
    policy = blank_cpu_policy(checkpoint["voltrl"]["policy"])
    policy.load_state_dict(policy_weights(checkpoint))
    policy.run_settings = {key: checkpoint["voltrl"][key] for key in ("env", "eval", "seed")}
    return policy.eval()


def blank_cpu_policy(description: dict[str, Any]) -> Policy:
    """A policy shaped as `Policy.describe` says, ready for weights."""
    # The policy may have been trained on other hardware.
    low_precision = description["dtype"] == "bfloat16" and has_bfloat16("cpu")
    # Drawing weights that are about to be replaced should not move the caller's random stream.
    with torch.random.fork_rng(devices=[]):
        return Policy(
            EnvSpec.from_plain(description["env_spec"]),
            stored_policy_settings(description),
            torch.bfloat16 if low_precision else torch.float32,
            import_class(path, Network) if (path := description.get("network")) else ActorCritic,
            description.get("network_args"),
        )
