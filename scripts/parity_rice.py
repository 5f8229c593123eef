"""RICE-N beside an episode of the competition's own version."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from voltrl.envs.env_spec import AGENTS
from voltrl.settings import RiceSettings, SetupError
from voltrl.tasks.rice.env import RiceEnv
from voltrl.tasks.rice.report import series_of

# Where exports take all that is not invested, home goods are rounding noise under a square root.
_TOLERANCES = {
    **dict.fromkeys(("action_mask", "done", "timestep", "activity_timestep", "stage"), 0.0),
    **dict.fromkeys(("consumption", "utility", "social_welfare", "reward", "rewards"), 1e-3),
    **dict.fromkeys(("scaled_imports", "tariffed_imports", "features"), 1e-3),
    "current_balance": 5e-3,
}
_USUAL_TOLERANCE = 1e-5


def compare(trace: Path, regions: Path) -> dict[str, tuple[float, float]]:
    try:
        reference = dict(np.load(trace))
        levels = reference["action_mask"].shape[2] - 2 * _accepting_heads(reference)
        levels //= reference["actions"].shape[2] - _accepting_heads(reference)
        negotiation = bool(reference["negotiation_on"])
        settings = RiceSettings(regions=str(regions), negotiation=negotiation, levels=levels)
        ours = _replay(RiceEnv(settings, [0]), reference)
        return {
            name: (
                _worst(values, reference[name]),
                _TOLERANCES.get(name.removesuffix("_all_regions"), _USUAL_TOLERANCE),
            )
            for name, values in ours.items()
        }
    except SetupError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, BadZipFile) as error:
        raise SetupError(
            f"{trace} is not a reference episode of this world ({error!r})."
        ) from error


def _accepting_heads(reference: dict[str, np.ndarray]) -> int:
    return reference["actions"].shape[1] * bool(reference["negotiation_on"])


def _replay(env: RiceEnv, reference: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    actions = torch.tensor(reference["actions"]).long()
    if actions.shape[1:] != (env.world.regions, len(env.actions.space.nvec)):
        raise ValueError(f"its actions are {list(actions.shape)}")
    step = env.reset()
    steps, states, masks = [step], [env.state], [_whole_mask(env)]
    for action in actions:
        step = env.step(step.set((AGENTS, "action"), action[None]))["next"]
        steps.append(step)
        states.append(env.state)
        masks.append(_whole_mask(env))
    own = torch.cat([step[AGENTS, "observation"] for step in steps])
    shared = torch.stack([step["shared"] for step in steps]).expand(-1, env.world.regions, -1)
    seen = torch.cat([own[..., : env.world.regions], shared, own[..., env.world.regions :]], 2)
    return {
        **series_of(states),
        "rewards": np.stack([step[AGENTS, "reward"][0] for step in steps[1:]]),
        "done": np.stack([step["done"][0] for step in steps[1:]]),
        "features": seen.numpy()[:, reference["obs_regions"]],
        "action_mask": np.stack(masks),
    }


def _whole_mask(env: RiceEnv) -> torch.Tensor:
    """The reference also gives the limits of heads that the next step does not read."""
    shown = env.observe()[AGENTS].get("action_mask")
    mask = env.actions.mask(env.actions.choices, env.allowed, 1, torch.device("cpu")).clone()
    for name in env.reading if shown is not None else ():
        mask[..., env.actions.flags[name]] = shown[..., env.actions.flags[name]]
    return mask[0]


def _worst(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    theirs = theirs.astype(float)
    return float(np.max(np.abs(ours - theirs) / (1 + np.abs(theirs))))
