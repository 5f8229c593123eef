import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
from harness import shared_file
from hypothesis import HealthCheck, given, settings, strategies as st
from tiny_scenes import car, road, scene, write

from voltrl.settings import DrivingSettings, SetupError
from voltrl.tasks.driving import DrivingEnv, reader, supply
from voltrl.tasks.driving.generator import generate_scene
from voltrl.tasks.driving.reader import BadScene, read_scene
from voltrl.tasks.driving.scene import meetings, meets_edge

CARS = [car(0, 0, 0.03, 5), car(0, 20, 0.05, 3, valid=[*range(40), *range(50, 70)])]
GOOD = scene(CARS, [road("road_edge", (0, -5), (50, -5))])
TEXT = json.dumps(GOOD, indent=1)


def tracks(path):
    return read_scene(Path(path)).recording.tracks


def changed(**entries):
    return json.dumps(scene([{**CARS[0], **entries}])).encode()


def test_both_dialects_read_alike():
    nocturne = scene(CARS, dialect="nocturne")
    nocturne["objects"][0]["heading"][20] += 720
    found = tracks(write(nocturne))
    np.testing.assert_allclose(found, tracks(write(scene(CARS))), atol=1e-9)
    np.testing.assert_allclose(found[:, 10, 2:], [[0.03, 5], [0.05, 3]])
    assert np.abs(found[0]).max() < 100


@given(st.floats(0.3, 3), st.sampled_from([-1, 1]), st.booleans(), st.booleans())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
def test_the_unit_of_headings_follows_from_the_motion(size, sign, degrees, gpudrive):
    cars = [car(0, 0, sign * size, 5), car(0, 90, 1.5)]
    tree = scene(cars, dialect="nocturne" if degrees else "gpudrive")
    tree.pop("scenario_id", None)
    found = tracks(write(tree | ({"scenario_id": "a"} if gpudrive else {})))
    np.testing.assert_allclose(found[:, 10, 2], [sign * size, 1.5])


def test_reversing_is_not_taken_for_another_unit():
    found = tracks(write(scene([car(0, 0, 3.0, -2), car(0, 90, 1.57)])))
    np.testing.assert_allclose(found[:, 10, 2], [3.0, 1.57])


@pytest.mark.parametrize("heading", [0.15, -0.05, 3.13, -3.1])
@pytest.mark.parametrize("dialect", ["gpudrive", "nocturne"])
def test_traffic_near_the_x_axis_settles_the_unit_without_any_key(heading, dialect):
    tree = scene([car(0, 0, heading, 5), car(0, 90, 1.57)], dialect=dialect)
    tree.pop("scenario_id", None)
    np.testing.assert_allclose(tracks(write(tree))[:, 10, 2], [heading, 1.57])


def test_a_file_that_fits_both_units_must_say_which_it_has():
    tree = {"objects": [car(0, 0, 0, 5), car(0, 90, 1.5)], "roads": []}
    with pytest.raises(SetupError, match=r"either unit.*heading_unit"):
        tracks(write(tree))
    for unit, heading in {"radians": 1.5, "degrees": np.radians(1.5)}.items():
        assert tracks(write(tree | {"heading_unit": unit}))[1, 10, 2] == pytest.approx(heading)


def test_one_real_recording_in_both_units():
    real = shared_file("driving/nocturne_280.json.gz")
    tree = json.loads(gzip.decompress(real.read_bytes()))
    for each in tree["objects"]:
        each["heading"] = np.radians(each["heading"]).tolist()
    np.testing.assert_allclose(tracks(write(tree)), tracks(real), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json.gz", gzip.compress(TEXT.encode())),
        ("A.JSON.GZ", gzip.compress(TEXT.encode())),
        ("a.json", f"\n{TEXT}\n\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.json", TEXT.replace("vehicle", " Vehicle ").encode()),
    ],
    ids=range(4),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, content):
    Path(name).write_bytes(content)
    assert np.array_equal(tracks(name), tracks(write(GOOD)))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", TEXT[:999].encode(), "cut short"),
        ("a.json", b"", "cut short"),
        ("a.json.gz", gzip.compress(TEXT.encode())[:300], "cut short"),
        ("a.json.gz", TEXT.encode(), "not gzip"),
        ("a.json", TEXT.replace("tiny", "Köln").encode("latin1"), "not UTF-8"),
        ("a.json", b"\x89PNG\r\n", "not UTF-8"),
        ("a.json", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.json", TEXT.replace("road_edge", "road_egde").encode(), "the type 'road_egde'"),
        ("a.json", changed(valid=[None] * 91), "true or false under `valid`"),
        ("a.json", changed(heading=[90] * 91), "do not point the way"),
        ("a.json", b"[" * 100_000, "not JSON"),
        ("a.json", b'{"name": "a package"}', "lacks the `objects`"),
        ("a.json", changed(position={"x": [0] * 91, "y": [0] * 91}), "old layout"),
        ("a.json", changed(heading=[0] * 90), "91 values under `heading`"),
        ("a.json", changed(length=None), "null, NaN"),
        ("a.json", changed(width=-2), "measures 4 by -2"),
        ("a.json", changed(type="car"), "the type 'car'"),
        ("a.json", changed(type="pedestrian"), "no controllable vehicle"),
        ("a.json", json.dumps(scene([car(0, 0)])).encode(), "no controllable vehicle"),
    ],
    ids=range(19),
)
def test_a_bad_file_is_named_with_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(SetupError, match=f"{name} .*{cause}"):
        DrivingEnv(DrivingSettings(scenes=name), [0])


def test_a_file_that_unpacks_past_the_limit_is_refused():
    Path("a.json.gz").write_bytes(gzip.compress(b" " * 2**20) * 10_000)
    with pytest.raises(BadScene, match=f"more than {reader.LARGEST_FILE_MB} MB"):
        tracks("a.json.gz")


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), JSON)
def test_any_damage_is_either_harmless_or_explained(data, value):
    tree = node = json.loads(TEXT)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or data.draw(st.integers(0, 3)) == 3:
            break
        node = node[key]
    node[key] = value
    try:
        env = DrivingEnv(DrivingSettings(scenes=str(write(tree))), [0])
    except SetupError as error:
        assert "scene.json cannot be used" in str(error)
    else:
        assert env.rollout(2)["next", "agents", "observation"].isfinite().all()


def test_a_folder_deals_each_scene_once_that_has_a_vehicle_to_control():
    for name in ("a.json", "b.json", "C.JSON"):
        write(GOOD, f"scenes/{name}")
    write(scene([car(0, 0)]), "scenes/parked.json")
    for name in ("valid_files.json", "._a.json", "notes.txt"):
        write({}, f"scenes/{name}")
    settings = DrivingSettings(scenes="scenes", hold_out=False)
    source = supply.SceneSupply(settings, np.random.default_rng(0))
    for _ in range(3):
        assert {Path(source.draw()[0]).name for _ in range(3)} == {"a.json", "b.json", "C.JSON"}


def test_a_folder_with_nothing_to_drive_in_is_refused():
    with pytest.raises(SetupError, match="Cannot open the scenes"):
        DrivingEnv(DrivingSettings(scenes="scenes"), [0])
    write(GOOD, "scenes/a.txt")
    with pytest.raises(SetupError, match=r"has no \.json"):
        DrivingEnv(DrivingSettings(scenes="scenes"), [0])
    write(scene([car(0, 0)]), "scenes/a.json")
    with pytest.raises(SetupError, match="no controllable vehicle"):
        DrivingEnv(DrivingSettings(scenes="scenes"), [0])


@pytest.mark.slow
def test_ten_thousand_scenes_are_read_only_as_they_come_and_few_are_kept():
    original = write(GOOD, "scenes/0.json")
    for number in range(1, 10_000):
        os.link(original, f"scenes/{number}.json")
    source = supply.SceneSupply(
        DrivingSettings(scenes="scenes", hold_out=False), np.random.default_rng(0)
    )
    assert len({source.draw()[0] for _ in range(100)}) == 100
    cache = source.load.cache_info()
    assert (cache.misses, cache.currsize) == (100, 64)

    settings = DrivingSettings(
        scenes="scenes", hold_out=False, scene_pool=40, episodes_per_scene=16
    )
    source = supply.SceneSupply(settings, np.random.default_rng(0))
    drawn = [source.draw()[0] for _ in range(40 + 1600)]
    cache = source.load.cache_info()
    assert len(set(drawn)) == cache.misses == 40 + 1600 / 16
    assert cache.currsize == 40 + 64
    # Without the pool, these would be of two scenes.
    assert len(set(drawn[-32:])) > 16
    assert set(drawn[-16:]) <= set(list(dict.fromkeys(drawn))[-40:])


def test_a_pool_forgets_the_files_that_have_gone_when_a_run_continues():
    settings = DrivingSettings(scenes="scenes", hold_out=False, scene_pool=8)
    gone, _ = (write(GOOD, f"scenes/{name}.json") for name in "ab")
    source = supply.SceneSupply(settings, np.random.default_rng(0))
    assert {Path(source.draw()[0]).name for _ in range(40)} == {"a.json", "b.json"}
    gone.unlink()
    later = supply.SceneSupply(settings, np.random.default_rng(0))
    later.load_state_dict(source.state_dict())
    assert {Path(later.draw()[0]).name for _ in range(40)} == {"b.json"}


@pytest.mark.parametrize("seed", range(12))
def test_a_generated_scene_repeats_and_its_logs_are_clean_drives(seed):
    made = generate_scene(seed)
    logs = made.recording
    assert np.array_equal(logs.tracks, generate_scene(seed).recording.tracks)
    assert not np.array_equal(logs.tracks[0], generate_scene(seed + 6).recording.tracks[0])
    assert not meetings(logs.tracks, logs.valid, logs.sizes).any()
    assert not meets_edge(logs.tracks, logs.valid, logs.sizes, logs.roads).any()
    steps = logs.valid[:, 1:] & logs.valid[:, :-1]
    change = np.diff(logs.tracks, axis=1)[steps]
    # Each can be followed with the accelerations on offer.
    assert change[:, 3].min() >= -0.3
    assert change[:, 3].max() <= 0.2
    speed = logs.tracks[:, 1:, 3][steps] - change[:, 3] / 2
    np.testing.assert_allclose(np.hypot(*change[:, :2].T), speed / 10, atol=0.1)
