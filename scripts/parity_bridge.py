"""The bridge simulator beside auctions that were bid in OpenSpiel. Nothing may differ."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voltrl.envs.env_spec import AGENTS
from voltrl.settings import BridgeSettings, SetupError
from voltrl.tasks.bridge import notation, rules
from voltrl.tasks.bridge.env import BridgeEnv
from voltrl.tasks.bridge.notation import CALLS, SEATS, VULNERABILITIES
from voltrl.tasks.bridge.rules import WORST_SCORE, contract_name
from voltrl.utils.reading import read_text


def compare(auctions: Path) -> dict[str, tuple[float, float]]:
    env = BridgeEnv(BridgeSettings(duplicate=False), [0])
    wrong: Counter[str] = Counter()
    lines = read_text(auctions).splitlines()
    try:
        for case in map(json.loads, filter(str.strip, lines)):
            for key, ours in _replay(env, case).items():
                wrong[key] += ours != case[key]
    except (KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{auctions} is not a file of reference auctions ({error!r}).") from error
    if not wrong:
        raise SetupError(f"{auctions} has no auctions.")
    return {f"auctions whose {key} differs": (count, 0) for key, count in wrong.items()}


def _replay(env: BridgeEnv, case: dict[str, Any]) -> dict[str, Any]:
    dealer, vulnerable = SEATS.index(case["dealer"]), VULNERABILITIES.index(case["vulnerable"])
    deal = (notation.parse_deal(case["deal"])[None], np.array([case["dd_tricks"]], np.int8))
    conditions = np.array([[dealer, vulnerable, 0, *range(4)]])
    rules.deal(env.boards, env.auctions, np.arange(1), *deal, conditions)
    found: dict[str, Any] = {"auction": [], "legal_counts": []}
    for name in case["auction"]:
        view = env.observe()[AGENTS]
        (mask,), (seen,) = (
            view["action_mask"][view["active_mask"]],
            view["observation"][view["active_mask"]],
        )
        found["legal_counts"].append(int(mask.sum()))
        found["legal_before_last"] = [CALLS[call] for call in mask.nonzero()]
        found["obs480_before_last"] = seen.nonzero()[:, 0].tolist()
        if not mask[CALLS.index(name)]:
            return found
        outcome = env.step_envs({AGENTS: torch.full((1, 4), CALLS.index(name))})
        found["auction"].append(name)
        if outcome["done"]:
            break
    else:
        return found | {"auction": "unfinished"}
    auction = env.auctions[0]
    found["score_ns"] = round(float(outcome[AGENTS]["reward"][0, 0]) * WORST_SCORE)
    found |= {"contract": contract_name(auction), "declarer": None, "tricks": None}
    if auction["bid"]:
        seat, (_, strain) = rules.declarer(auction), rules.level_and_strain(auction["bid"])
        found |= {"declarer": SEATS[seat], "tricks": int(env.boards["tricks"][0, strain, seat])}
    return found
