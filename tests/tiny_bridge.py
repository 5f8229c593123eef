"""One deal, whose table was solved, and short ways to bid it."""

from pathlib import Path

import numpy as np
from harness import play

from voltrl.settings import BridgeSettings
from voltrl.tasks.bridge.env import BridgeEnv
from voltrl.tasks.bridge.notation import call_number

DEAL = "N:AKQJT98765432... .AKQJT98765432.. ..AKQJT98765432. ...AKQJT98765432"
"""Each player holds a whole suit, so a side takes all the tricks in its suits and else none."""
TRICKS = [[0, 13, 0, 13], [13, 0, 13, 0], [0, 13, 0, 13], [13, 0, 13, 0], [0, 0, 0, 0]]
DIGITS = "0d0d00d0d000d0d00d0d"


def pbn(deal=DEAL, digits=DIGITS, auction="", board=1, dealer="N", vulnerable="None"):
    tags = {"Board": board, "Dealer": dealer, "Vulnerable": vulnerable, "Deal": deal}
    tags |= {"DoubleDummyTricks": digits} if digits else {}
    tags |= {"Auction": dealer} if auction else {}
    return "".join(f'[{tag} "{value}"]\n' for tag, value in tags.items()) + f"{auction}\n\n"


def write(text, name="deals.pbn"):
    path = Path(name).absolute()
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def bid(auction, deal=DEAL, **settings):
    """The steps of these calls on one board."""
    path = write(pbn(deal), f"{abs(hash(deal))}.pbn")
    env = BridgeEnv(BridgeSettings(deals=str(path), symmetries=False, **settings), [0])
    calls = [call_number(name) for name in auction.split()]
    return play(env, np.repeat(calls, 4).reshape(-1, 1, 4))[0]
