"""A command replaces only its own files, and all of them or none."""

import gc
import io
import sys
from pathlib import Path

import pytest

from efevi import console
from lexmaze.cli import main
from lexmaze.output import csv_with, staged

OUTPUTS = {"a.csv": csv_with("x y"), "b.csv": csv_with("x *"), "c.png": None}


def write(folder, run):
    with staged(folder, OUTPUTS) as staging:
        for name in OUTPUTS:
            (staging / name).write_text(f"x,y\nMatplotlib,{run}")


def runs_in(folder):
    return [(folder / name).read_text().rpartition(",")[2] for name in OUTPUTS]


def test_own_files_are_replaced_and_others_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, "old")
    write(tmp_path, "new")
    assert runs_in(tmp_path) == ["new"] * 3
    assert {file.name for file in tmp_path.iterdir()} == {*OUTPUTS, "notes.txt"}


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        ("reproduce", "trials.csv", "participant,trial\n1,1\n"),
        ("reproduce", "estimates.csv", "participant,model,parameter,estimate\n"),
        ("reproduce", "figure1.png", "Matplotlib"),
        ("fit absent.csv", "estimates.csv", "variant,measure,condition,period,mean,sd,low,high\n"),
        ("recover", "recovery.png", "a photograph"),
        ("simulate", "data.csv", "participant,trial,cue,asked,hint,response,intended\n"),
    ],
)
def test_a_file_in_the_way_is_refused_before_any_work(tmp_path, monkeypatch, command, name, text):
    monkeypatch.chdir(tmp_path)
    Path("absent.csv").touch()
    (out := Path("out")).mkdir()
    (out / name).write_text(text)
    with pytest.raises(SystemExit, match=f"{name} is in the way"):
        main([*command.split(), "--out", str(out / name if command == "simulate" else out)])
    assert [file.read_text() for file in out.iterdir()] == [text]


@pytest.mark.parametrize("locked", OUTPUTS)
def test_a_locked_file_loses_neither_old_nor_new_results(tmp_path, monkeypatch, locked):
    write(tmp_path, "old")
    replace = Path.replace

    def replace_unless_locked(source, target):
        if tmp_path / locked in (source, target):
            raise PermissionError(13, "Permission denied", str(target))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    with pytest.raises(PermissionError, match="new results are in") as error:
        write(tmp_path, "new")
    (kept,) = (path for path in tmp_path.iterdir() if path.is_dir())
    assert str(kept) in str(error.value)
    assert (runs_in(tmp_path), runs_in(kept)) == (["old"] * 3, ["new"] * 3)


def test_ctrl_c_during_garbage_collection_stops_the_run(tmp_path):
    def interrupted(phase, info):
        gc.callbacks.remove(interrupted)
        raise KeyboardInterrupt

    write(tmp_path, "old")
    with pytest.raises(SystemExit, match="interrupted"), console.command("lexmaze"):
        gc.callbacks.append(interrupted)
        gc.collect(0)
        write(tmp_path, "new")
    assert runs_in(tmp_path) == ["old"] * 3


def test_text_that_the_output_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with console.command("lexmaze"):
        print("γ كتب", end="")
    assert sys.stdout.buffer.getvalue() == rb"\u03b3 \u0643\u062a\u0628"
