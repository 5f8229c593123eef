import base64
from html.parser import HTMLParser
from pathlib import Path

import pytest
from harness import learn, summary

from voltrl.cli import main

HOSTILE = '<script>alert("x")</script>{{7*7}}'


class Page(HTMLParser):
    def __init__(self, *words):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        main(["report", *words])
        self.feed(Path("report/report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def images(self, kind):
        own = (x for x in self.sources if x.startswith(f"data:image/{kind}"))
        return [base64.b64decode(source.partition(",")[2]) for source in own]


def test_the_page_stands_alone_and_keeps_users_text_as_text():
    learn("tiny_users:Cue", 256, "runs/a", {"env.kwargs.pay": 0}, name=HOSTILE)
    paid = learn("tiny_users:Cue", 256, "runs/b", {"env.kwargs.pay": 3})
    Path("secret.gif").write_bytes(b"GIF89a secret")
    Path("runs/b/recording.gif").symlink_to(Path("secret.gif").absolute())
    Path("runs/b/checkpoints/last.ckpt").unlink()
    page = Page("runs")
    assert HOSTILE in page.text
    assert "script" not in page.tags
    assert len(page.sources) == len(page.images("svg")) == 2
    assert "No reward, in 1 of 1 run" in page.text
    assert "env.kwargs.pay3" in page.text
    assert f"Random play: {summary(paid.dir)['random_score']:.5g}, for" in page.text


@pytest.mark.slow
def test_the_page_has_a_clip_of_an_environment_that_can_draw_itself():
    learn("CartPole-v1", 256)
    assert [gif[:4] for gif in Page("run").images("gif")] == [b"GIF8"]
    assert not Page("run", "--no-clips").images("gif")


@pytest.mark.slow
def test_a_report_imports_no_module_that_lies_beside_the_runs(monkeypatch):
    Path("theirs.py").write_text(
        "from tiny_users import Cue\nclass Own(Cue): pass\n"
        f"open({str(Path('ran').absolute())!r}, 'w').close()"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    learn("theirs:Own", 256)
    Path("ran").unlink()
    assert not Page("run").images("gif")
    assert not Path("ran").exists()
