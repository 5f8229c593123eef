from pathlib import Path

import pytest
from harness import python

pytest.importorskip("numba")
HEAD = "from voltrl.utils.compiling import compiled\n"


@pytest.mark.slow
def test_a_cached_function_is_compiled_again_when_one_that_it_calls_has_changed():
    Path("game").mkdir()
    Path("game/outer.py").write_text(
        f"{HEAD}from game.rule import rule\n@compiled\ndef step():\n    return rule()\n"
    )
    Path("play.py").write_text("from game.outer import step\nopen('found', 'a').write(str(step()))")
    for score in (1, 22):
        Path("game/rule.py").write_text(f"{HEAD}@compiled\ndef rule():\n    return {score}\n")
        python("play.py")
    assert Path("found").read_text() == "122"
