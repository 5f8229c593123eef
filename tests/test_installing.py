"""voltrl as a user installs it, and runs it outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import TESTS, python, sampled, summary

ROOT = TESTS.parent
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")


def pip(command, *words):
    done = subprocess.run(
        [sys.executable, "-m", "pip", command, *OFFLINE, *words], capture_output=True, text=True
    )
    assert not done.returncode, done.stderr


def wheel():
    pip("wheel", "--wheel-dir", "dist", ROOT)
    (built,) = Path("dist").glob("voltrl-*.whl")
    return built


def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("This copy is no git repository.")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", sampled([(wheel,), (git_url,)], [(wheel,)]))
def test_an_installed_copy_trains_pong_with_its_tuned_settings(source):
    site = Path("site").absolute()
    pip("install", "--target", site, source())
    installed = {"fresh": True, "PYTHONPATH": str(site)}
    home = python("-c", "import voltrl; print(voltrl.__file__)", **installed).stdout
    assert Path(home.strip()).is_relative_to(site)

    short = "total_steps=5120 eval.episodes=1 eval.max_episode_steps=20 eval.surveys=false"
    python(site / "bin/voltrl", "train", "env=pong", *short.split(), "run_dir=run", **installed)
    assert summary(Path("run"))["status"] == "finished"
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["model"]["init_args"]["algo"]["sil_weight"] == 0.5
