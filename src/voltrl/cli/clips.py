"""Finding or recording a clip of each environment's best run, for a report's page."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from voltrl.runs.comparing import Group

_MOST_RECORDED, _STEPS, _SECONDS = 3, 200, 60
_MOST_BYTES = 8 * 10**6


def clips_of(groups: Sequence[Group], trust: bool) -> dict[str, tuple[bytes, str]]:
    """For each environment that can be shown, a GIF and its caption. Groups come best first."""
    best: dict[str, Path] = {}
    for group in (group for group in groups if group.runs):
        best.setdefault(group.environment, group.runs[0].folder)
    clips = {}
    for number, (environment, run) in enumerate(best.items()):
        if gif := _read(file := run / "recording.gif"):
            clips[environment] = gif, f"The clip in {file}"
        elif number < _MOST_RECORDED and (gif := _recorded(run, trust)):
            clips[environment] = gif, f"The latest policy of {run}"
    return clips


def _read(file: Path) -> bytes | None:
    with suppress(OSError):
        # A link in a run that was received could put any of the user's files into the page.
        if file.is_file() and not file.is_symlink() and file.stat().st_size <= _MOST_BYTES:
            return content if (content := file.read_bytes()).startswith(b"GIF8") else None
    return None


def _recorded(run: Path, trust: bool) -> bytes | None:
    """Record in a process of its own, since drawing may crash, and a report imports no torch."""
    if not (run / "checkpoints" / "last.ckpt").is_file():
        return None
    with TemporaryDirectory() as folder, suppress(subprocess.TimeoutExpired):
        file = Path(folder, "clip.gif")
        words = [
            "record",
            run.absolute(),
            "-o",
            file,
            f"--max-steps={_STEPS}",
            *["--trust"] * trust,
        ]
        # From an empty folder, no module that came with the runs can be imported.
        place = None if trust else folder
        command = [sys.executable, "-m", "voltrl", *map(str, words)]
        subprocess.run(command, cwd=place, capture_output=True, timeout=_SECONDS, check=False)
        return _read(file)
    return None
