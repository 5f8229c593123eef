import codecs
import re
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from harness import shared_file
from tiny_rice import write_world

from voltrl.settings import RiceSettings, SetupError
from voltrl.tasks.rice.env import RiceEnv
from voltrl.tasks.rice.files import read_world
from voltrl.tasks.rice.world import synthetic_world

ALIASES = "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def change(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text(), count=1)
    assert count
    file.write_text(text)


def test_regions_go_by_their_file_names_as_text():
    world = read_world(shared_file("rice/region_yamls"))
    assert (world.regions, world.synthetic) == (27, False)
    assert world.values["labor"][0] == 476.878017
    assert world.values["discount_rate"].tolist() == [0.015] * 27


def test_files_as_people_save_them_read_like_clean_ones():
    folder = write_world()
    change(folder / "0000.yml", "xrho: .*", "XRHO: 15e-3")
    for file in list(folder.iterdir()):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
        file.rename(file.with_name(file.name.upper()))
    (folder / "._0000.yml").write_bytes(b"\0\5\26\7")
    (folder / "notes.txt").write_text("Not a region.")
    np.testing.assert_equal(read_world(folder).values, synthetic_world(3, 0).values)


def test_a_region_falls_back_on_the_defaults_and_numbers_are_decimal():
    folder = write_world()
    change(folder / "0001.yml", "  xK_0.*", "")
    change(folder / "0002.yml", "xK_0.*", "xK_0: 010")
    change(folder / "default.yml", "^", "_RICE_CONSTANT: {xK_0: 2.5, xscale_1: 1}\n")
    assert read_world(folder).values["capital"][1:].tolist() == [2.5, 10]


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "complaint"),
    [
        ("0001.yml", "  xK_0.*", "", "0001.yml lacks xK_0"),
        ("default.yml", "  xF_2x.*", "", "default.yml lacks xF_2x"),
        (
            "0002.yml",
            "xA_0.*",
            "xA_0: 1,5",
            "0002.yml, line 2: xA_0 is '1,5'. Give it a number above 0",
        ),
        ("0002.yml", "xA_0.*", "xA_0:", "0002.yml, line 2: xA_0 is None"),
        ("0002.yml", "xg_A.*", "xg_A: .nan", "xg_A is '.nan'"),
        ("0002.yml", "xg_A.*", "xg_A: yes", "xg_A is 'yes'"),
        ("0000.yml", "xL_0.*", "xL_0: -3", "xL_0 is '-3'"),
        ("default.yml", "    - 0.0088\n", "", "xPhi_T is .* 2 by 2 numbers"),
        ("default.yml", "xN.*", "xN: 1e9", "default.yml: xN needs a whole number"),
        ("0000.yml", "(?s).*", "", "0000.yml has no map _RICE_CONSTANT"),
        ("0000.yml", "  xK_0", "\txK_0", "0000.yml, line 3 has a tab"),
        (
            "0000.yml",
            "xK_0.*",
            "xK_0: !!python/name:os.getcwd",
            "0000.yml, line 3 is not valid YAML",
        ),
        ("0001.yml", "xK_0", "xK0", "0001.yml, line 3: .* no xK0.*Did you mean xK_0"),
        ("0001.yml", "  xK_0", "  xN: 5\n  xK_0", "0001.yml, line 3: _RICE_CONSTANT has no xN"),
        ("0001.yml", "  xK_0", "  XK_0: 1\n  xK_0", "0001.yml, line 4 .*xK_0 comes twice"),
        ("0001.yml", "^", "xK_0: 3\n", "0001.yml, line 1: xK_0 is not one of _RICE_CONSTANT"),
        ("default.yml", "^", "xN: 3\n", "default.yml, line 1: xN is not one of"),
        ("0001.yml", "xK_0.*", "xK_0: 1:30", "xK_0 is '1:30'"),
        ("0001.yml", "xT_AT_0.*", "xT_AT_0: 1.1", "differ in xT_AT_0"),
        pytest.param("0001.yml", "xK_0.*", "xK_0: " + "[" * 30_000, "nest", id="deep"),
        pytest.param("0001.yml", "^", ALIASES, "counting what its aliases", id="aliased"),
        pytest.param("0000.yml", "^", "#" * 70_000, "0000.yml is larger than 64 kB", id="large"),
        ("0000.yml", "xalpha.*", "xalpha: 1", "utility is NaN or infinite by period 1"),
    ],
)
def test_a_faulty_file_is_named(name, pattern, replacement, complaint):
    folder = write_world()
    change(folder / name, pattern, replacement)
    with pytest.raises(SetupError, match=complaint):
        RiceEnv(RiceSettings(regions=str(folder)), [0])


def test_an_empty_or_missing_folder_is_named(tmp_path):
    with pytest.raises(SetupError, match=f"{tmp_path} has 0 default.yml and 0 other"):
        read_world(tmp_path)
    with pytest.raises(SetupError, match=r"Cannot read env.regions=.*nowhere"):
        read_world(tmp_path / "nowhere")


def test_the_defaults_may_lie_elsewhere():
    folder = write_world()
    defaults = (folder / "default.yml").rename("elsewhere.yml")
    with pytest.raises(SetupError, match=r"env\.region_defaults"):
        read_world(folder)
    np.testing.assert_equal(read_world(folder, defaults).values, synthetic_world(3, 0).values)
    settings = RiceSettings(regions=str(folder), region_defaults=str(defaults))
    assert RiceEnv(settings, [0]).env_spec.groups["agents"].agents == 3


def test_named_defaults_in_the_folder_are_no_region_however_their_path_is_spelt():
    folder = write_world()
    change(folder / "default.yml", "^", (folder / "0000.yml").read_text())
    defaults = (folder / "default.yml").rename(folder / "base.yml")
    assert read_world(folder, folder / ".." / folder.name / defaults.name).regions == 3


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("default - Copy.yml", "_DICE_CONSTANT is not one of"), ("0003.yml.txt", "would be left out")],
)
def test_a_stray_file_is_neither_a_region_nor_lost(name, complaint):
    folder = write_world()
    shutil.copy(folder / "default.yml", folder / name)
    with pytest.raises(SetupError, match=f"{name}.*{complaint}"):
        read_world(folder)


def test_a_fingerprint_follows_the_numbers_and_the_protocol_and_runs_nothing():
    def fingerprints(folder):
        return RiceSettings(regions=str(folder), protocol="own.py:Own").fingerprints()

    Path("own.py").write_text("raise SystemExit")
    before = fingerprints(write_world())
    folder = Path("world").rename("moved")
    change(folder / "0000.yml", "^", "# A comment.\n")
    assert fingerprints(folder) == before
    change(folder / "default.yml", "xN.*", "xN: 10")
    Path("own.py").write_text("raise SystemError")
    assert fingerprints(folder).keys() == before.keys() == {"env.regions", "env.protocol"}
    assert not set(fingerprints(folder).values()) & set(before.values())


@pytest.mark.parametrize(
    ("description", "complaint"),
    [
        ('{"format": 1}', None),
        ('{"format": 2}', "has format 2.*Upgrade voltrl"),
        ("[" * 100_000, "nested more"),
        (" " * 2**21, "past 1 MB"),
        ("[]", "is damaged"),
    ],
    ids=range(5),
)
def test_a_submission_opens_only_in_a_format_that_is_known(description, complaint):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("submission.json", description)
        for file in write_world().iterdir():
            archive.write(file, f"world/{file.name}")
    with pytest.raises(SetupError, match=complaint) if complaint else nullcontext():
        assert read_world(Path("a.zip")).regions == 3


def test_a_region_that_is_not_utf8_is_told_so():
    file = write_world() / "0001.yml"
    file.write_bytes("# Türkiye\n".encode("latin1") + file.read_bytes())
    with pytest.raises(SetupError, match=r"0001\.yml is not UTF-8"):
        read_world(file.parent)
