"""The bidding network of BEN (github.com/lorserker/ben), from a file that the user has fetched."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.tasks.bridge import auction as rules
from voltrl.tasks.bridge.table import turns
from voltrl.utils.compiling import compiled
from voltrl.utils.errors import SetupError, missing_extra

LARGEST_FILE_MB = 256
# Its first two numbers stand for the times before and after the auction.
_FIRST_CALL = 2
_CALLS = _FIRST_CALL + rules.CALL_COUNT
_VULNERABLE, _POINTS, _LENGTHS, _HOLDINGS, _HISTORY = 2, 4, 5, 9, 33
_INPUTS = _HISTORY + 4 * _CALLS


def ben_calls(network: Any, boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    """The likeliest legal call of whoever is to call on each board."""
    earlier_turns = auctions["length"] // 4
    chances = np.empty((len(boards), rules.CALL_COUNT), np.float32)
    # Padding all to the longest auction would multiply the work.
    for count in np.unique(earlier_turns):
        rows = np.flatnonzero(earlier_turns == count)
        inputs = {network.get_inputs()[0].name: encode(boards, auctions, rows, count + 1)}
        chances[rows] = network.run(None, inputs)[0][:, -1, _FIRST_CALL:]
    legal = turns(boards, auctions)[0].any(1)
    return np.where(legal, chances, -np.inf).argmax(1)


@compiled
def encode(boards: np.ndarray, auctions: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """[rows, count, inputs]: what the caller knew at each of their turns, this one included."""
    inputs = np.zeros((len(rows), count, _INPUTS), np.float32)
    for place, row in enumerate(rows):
        board, auction, own = boards[row], auctions[row], inputs[place]
        seat = rules.caller(auction)
        # Both sides are said to play its own system.
        own[:, :_VULNERABLE] = 1
        for side in range(2):
            own[:, _VULNERABLE + side] = board.vulnerable >> (seat + side) % 2 & 1
        own[:, _POINTS], own[:, _LENGTHS:_HOLDINGS] = -10 / 4, -3.25 / 1.75
        for card in np.flatnonzero(board.owners == seat):
            suit, below_ace = 3 - card % 4, 12 - int(card) // 4
            own[:, _POINTS] += max(4 - below_ace, 0) / 4
            own[:, _LENGTHS + suit] += 1 / 1.75
            own[:, _HOLDINGS + 6 * suit + min(below_ace, 5)] += 1
        for turn in range(count):
            for who in range(4):
                at = auction.length - 4 * (count - turn) + who
                call = auction.calls[at] + _FIRST_CALL if at >= 0 else 0
                own[turn, _HISTORY + _CALLS * who + call] = 1
    return inputs


def read_network(file: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise missing_extra("BEN's bidder", "onnx") from error
    fix = "Name BEN's models/onnx/bidder.onnx."
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        if Path(file).stat().st_size > LARGEST_FILE_MB * 2**20:
            raise SetupError(f"{file} is larger than the limit of {LARGEST_FILE_MB} MB. {fix}")
        # As bytes, so that it cannot name other files to be read.
        content = Path(file).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}. {fix}") from error
    try:
        network = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        (given,) = network.get_inputs()
        shape = network.run(None, {given.name: np.zeros((2, 3, _INPUTS), np.float32)})[0].shape
    # Its errors have no common class.
    except Exception as error:
        raise SetupError(f"{file} is not an ONNX network of {_INPUTS} inputs. {fix}") from error
    if shape != (2, 3, _CALLS):
        raise SetupError(f"{file} does not give {_CALLS} numbers for each turn. {fix}")
    return network
