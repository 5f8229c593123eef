import codecs
import re

import numpy as np
import pytest
from harness import shared_file
from tiny_rice import write_world

from voltrl.settings import RiceSettings, SetupError
from voltrl.tasks.rice.env import RiceEnv
from voltrl.tasks.rice.files import read_world
from voltrl.tasks.rice.world import synthetic_world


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


def test_a_region_falls_back_on_the_defaults_and_a_misspelt_key_is_warned_of(caplog):
    folder = write_world()
    change(folder / "0001.yml", "xK_0", "xK0")
    change(folder / "default.yml", "^", "_RICE_CONSTANT: {xK_0: 2.5, xscale_1: 1}\n")
    assert read_world(folder).values["capital"][1] == 2.5
    assert [re.search(r"\w+.yml sets \w+", m)[0] for m in caplog.messages] == ["0001.yml sets xK0"]


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "complaint"),
    [
        ("0001.yml", "  xK_0.*", "", "0001.yml lacks xK_0"),
        ("default.yml", "  xF_2x.*", "", "default.yml lacks xF_2x"),
        ("0002.yml", "xA_0.*", "xA_0: 1,5", "0002.yml: xA_0 is '1,5'. Give it a number above 0"),
        ("0002.yml", "xA_0.*", "xA_0:", "0002.yml: xA_0 is None"),
        ("0002.yml", "xg_A.*", "xg_A: .nan", "0002.yml: xg_A is nan"),
        ("0002.yml", "xg_A.*", "xg_A: yes", "0002.yml: xg_A is True"),
        ("0000.yml", "xL_0.*", "xL_0: -3", "0000.yml: xL_0 is -3"),
        ("default.yml", "    - 0.0088\n", "", "default.yml: xPhi_T is .* 2 by 2 numbers"),
        ("default.yml", "xN.*", "xN: 1e9", "default.yml: xN needs a whole number"),
        ("0000.yml", "(?s).*", "", "0000.yml has no map _RICE_CONSTANT"),
        ("0000.yml", "  xK_0", "\txK_0", "0000.yml is not plain YAML"),
        ("0000.yml", "xK_0.*", "xK_0: !!python/name:os.getcwd", "0000.yml is not plain YAML"),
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


def test_the_defaults_may_lie_elsewhere_and_an_unknown_key_is_warned_of_once(caplog):
    folder = write_world()
    defaults = (folder / "default.yml").rename("elsewhere.yml")
    for file in folder.iterdir():
        change(file, "  xK_0", "  xtax: 0.1\n  xK_0")
    with pytest.raises(SetupError, match=r"env\.region_defaults"):
        read_world(folder)
    np.testing.assert_equal(read_world(folder, defaults).values, synthetic_world(3, 0).values)
    settings = RiceSettings(regions=str(folder), region_defaults=str(defaults))
    assert RiceEnv(settings, [0]).env_spec.groups["agents"].agents == 3
    caplog.clear()
    read_world(folder.rename("again"), defaults)
    assert ["0000.yml sets xtax" in message for message in caplog.messages] == [True]


def test_named_defaults_in_the_folder_are_no_region_however_their_path_is_spelt():
    folder = write_world()
    change(folder / "default.yml", "^", (folder / "0000.yml").read_text())
    defaults = (folder / "default.yml").rename(folder / "base.yml")
    assert read_world(folder, folder / ".." / folder.name / defaults.name).regions == 3


def test_what_a_region_has_outside_its_map_is_warned_of_once(caplog):
    folder = write_world()
    for name in ("0001.yml", "0002.yml"):
        change(folder / name, "^", "xK_0: 3\n")
    copy = (folder / "default.yml").read_text() + (folder / "0000.yml").read_text()
    (folder / "default - Copy.yml").write_text(copy.replace("synthetic: true", ""))
    read_world(folder)
    first, second = sorted(caplog.messages)
    assert "0001.yml counts as a region, so its xK_0 is ignored" in first
    assert "Copy.yml counts as a region, so its _DICE_CONSTANT is ignored" in second


def test_a_region_that_is_not_utf8_is_told_so():
    file = write_world() / "0001.yml"
    file.write_bytes("# Türkiye\n".encode("latin1") + file.read_bytes())
    with pytest.raises(SetupError, match=r"0001\.yml is not UTF-8"):
        read_world(file.parent)
