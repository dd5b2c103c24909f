"""The benchmark page sums up its own tables."""

import pytest

from comparisons.benchmarks import page, sizes
from comparisons.benchmarks.timing import Seconds, Timing, markdown, read_markdown

TIMINGS = [
    Timing("quick", Seconds(1.5, 2e-5), Seconds(2.0, 3e-5), "a note"),
    Timing("short of the aim", Seconds(1200, 2e-3), Seconds(0.5, 3e-3)),
    Timing("alone", Seconds(1.0, 1.0)),
]


def section(text, name):
    return text.partition(f"<!-- {name} -->")[2].partition("<!-- end -->")[0]


def test_a_table_reads_back():
    found = read_markdown(markdown(TIMINGS))
    assert [(timing.case, timing.note) for timing in found] == [
        ("quick", "a note"),
        ("short of the aim", ""),
    ]
    assert (found[1].efevi.cold, found[0].pymdp.warm) == pytest.approx((1200, 3e-5))


def test_one_section_is_measured_and_the_others_are_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(sizes, "shapes", lambda: TIMINGS)
    monkeypatch.setattr(page, "prepare", lambda: None)
    page.main(tmp_path, ["shapes"])
    old, new = (path.read_text(encoding="utf-8") for path in (page.PAGE, tmp_path / page.PAGE.name))
    assert section(new, "mixed") == section(old, "mixed") != ""
    for kind in ("warm", "cold"):
        assert "plan: short of the aim" in section(new, f"behind-{kind}")
        assert "plan: quick" not in section(new, f"behind-{kind}")
    assert (tmp_path / "images" / "benchmarks.png").exists()
