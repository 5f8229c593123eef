"""Which scenes training and evaluation get."""

import gzip
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny_scenes import car, scene, write

from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import Evaluator
from voltrl.settings import DrivingSettings, EvalSettings, SetupError
from voltrl.tasks.driving import DrivingEnv, folders
from voltrl.tasks.driving.supply import SceneSupply


def tree(number):
    return scene([car(0, number, 1.0, 5)])


def fill(folder, numbers):
    for number in numbers:
        write(tree(number), f"{folder}/{number}.json")
    return folder


def names(settings):
    files = SceneSupply(settings, np.random.default_rng(0)).files
    return {Path(file).name.partition(".")[0] for file in files}


def both(**settings):
    return names(DrivingSettings(**settings)), names(DrivingSettings(**settings).for_eval())


def test_a_share_is_held_out_and_added_files_never_bring_a_trained_scene_into_it():
    ever_trained = set()
    for count in (2, 3, 20, 200):
        trained, held_out = both(scenes=fill("scenes", range(count)))
        assert len(trained) + len(held_out) == len(trained | held_out) == count
        assert trained
        assert held_out
        ever_trained |= trained
        assert not ever_trained & held_out
    assert 10 <= len(held_out) <= 30
    for file in list(Path("scenes").iterdir()):
        file.rename(file.with_suffix(".renamed.json"))
    assert both(scenes=str(Path("scenes").rename("moved"))) == (trained, held_out)


def test_scenes_that_begin_alike_are_still_told_apart():
    for number in range(10):
        write(scene([car(0, 0, 1.0, 5), car(50, number)]), f"scenes/{number}.json")
    trained, held_out = both(scenes="scenes")
    assert len(trained) + len(held_out) == len(trained | held_out) == 10
    assert both(scenes="scenes", eval_scenes="scenes/3.json")[0] == set("012456789")


def test_a_single_scene_is_evaluated_on_only_when_told():
    path = str(write(tree(0)))
    with pytest.raises(SetupError, match="too few different scenes"):
        both(scenes=path)
    assert both(scenes=path, eval_scenes=path) == ({"scene"}, {"scene"})
    assert both(scenes=path, hold_out=False) == ({"scene"}, {"scene"})


def test_a_scene_in_both_folders_is_not_trained_on_under_any_name_or_packing():
    fill("training", range(4))
    write(scene(tree(1)["objects"], dialect="nocturne"), "valid/a.json")
    text = json.dumps(tree(2), indent=2, sort_keys=True)
    Path("valid/b.json.gz").write_bytes(gzip.compress(text.encode()))
    assert both(scenes="training", eval_scenes="valid") == ({"0", "3"}, {"a", "b"})
    with pytest.raises(SetupError, match="leaves none to train on"):
        both(scenes="valid", eval_scenes="training")


def test_scenes_that_are_named_after_training_are_played_whole():
    stored = DrivingSettings(scenes=fill("training", range(8))).for_eval()
    assert len(names(stored.for_eval())) < 8
    assert len(names(replace(stored, eval_scenes="training").for_eval())) == 8
    assert len(names(replace(stored, scenes=fill("test", range(8, 13))).for_eval())) == 5
    assert len(names(replace(stored, scenes="test", max_eval_scenes=3).for_eval())) == 3


def test_evaluation_counts_and_plays_each_scene_once_however_it_is_shared_out():
    write(tree(0), f"{fill('valid', range(6))}/copy.json")
    write(scene([car(0, 0)]), "valid/parked.json")
    played = []
    for seeds in ([40, 41], [42]):
        env = DrivingEnv(DrivingSettings(eval_scenes="valid").for_eval(), seeds)
        assert env.distinct_episodes == 6
        env.rewind(3)
        for _ in range(2):
            env.restart_all()
            played += [Path(episode.key).stem for episode in env.episodes.values()]
    assert sorted(played) == list("012345")
    assert DrivingEnv(DrivingSettings().for_eval(), [0]).distinct_episodes is None


@pytest.mark.parametrize(
    ("damage", "checked_mb"),
    [(lambda text: text.replace('"length"', '"lenght"'), 256), (lambda text: text[:-9], 0)],
)
def test_a_damaged_file_among_many_is_refused_before_training(damage, checked_mb):
    Path(fill("scenes", range(30)), "bad.json").write_text(damage(json.dumps(tree(30))))
    settings = DrivingSettings(scenes="scenes", hold_out=False, checked_mb=checked_mb)
    with pytest.raises(SetupError, match=r"bad\.json cannot be used"):
        DrivingEnv(settings, env_seeds(0, Purpose.PROBE, 0, 1))


def test_what_is_known_of_a_file_goes_when_it_changes():
    fill("training", [1, 2])
    for number, left in ((1, {"2"}), (2, {"1"})):
        os.utime(write(tree(number), "valid.json"), (number, number))
        assert both(scenes="training", eval_scenes="valid.json")[0] == left


@pytest.mark.parametrize("whole_mb", [512, 0])
def test_a_fingerprint_follows_the_contents_and_not_the_place_or_the_times(whole_mb, monkeypatch):
    monkeypatch.setattr(folders, "_DIGESTED_WHOLE_MB", whole_mb)
    before = DrivingSettings(scenes=fill("a", range(3))).fingerprints()
    shutil.copytree("a", "b")
    os.utime("b/0.json", (1, 1))
    assert DrivingSettings(scenes="b").fingerprints() == before
    write(tree(3), "a/0.json")
    fill("b", [3])
    assert all(DrivingSettings(scenes=each).fingerprints() != before for each in "ab")


def test_the_scenes_that_score_a_choice_within_a_run_took_no_part_in_it():
    settings, played = DrivingSettings(eval_scenes=fill("valid", range(5))), []
    for purpose in (Purpose.VALIDATION, Purpose.TEST):
        evaluator = Evaluator(settings, env_seeds(0, purpose, 0, 1), EvalSettings(), total_envs=1)
        played.append(set(evaluator._matches[0].env._supply.files))
    assert ([*map(len, played)], played[0] & played[1]) == ([2, 3], set())
