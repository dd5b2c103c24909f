import csv
import io

import pandas as pd
import pytest

from lexmaze.fitting import read_trials
from lexmaze.fitting.designs import read_design
from lexmaze.fitting.sheets import write_sheet

KATABA, KUTUB = "كَتَبَ", "كُتُب"
CLEAN = """\
participant,trial,cue,prior,cost,asked,hint,response,intended
3,1,strong,0.5,0.25,1,R2,R2,R2
3,2,weak,0.6,0,0,,R1,R2
3,3,strong,0.45,0.1,,,,R1
3,4,strong,0.5,0.1,1,R1,,R1
"""
ROWS = list(csv.reader(io.StringIO(CLEAN)))


def joined(rows, **style):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **style}).writerows(rows)
    return text.getvalue()


def edited(change):
    return [ROWS[0], *([change(cell) for cell in row] for row in ROWS[1:])]


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="p.csv", **options):
        (tmp_path / name).write_bytes(text.encode(options.get("encoding", "utf-8")))
        return read_trials(tmp_path / name, **options)

    return read_text


def test_a_clean_file_gives_its_values(read):
    table = read(CLEAN)
    assert table["participant"].tolist() == ["3"] * 4
    assert table["prior"].tolist() == [0.5, 0.6, 0.45, 0.5]
    assert table["asked"].fillna(-1).tolist() == [1, 0, -1, 1]
    assert table["hint"].fillna("").tolist() == ["R2", "", "", "R1"]
    assert table["response"].fillna("").tolist() == ["R2", "R1", "", ""]
    assert table.attrs["assumed"] == {"payoff_correct": 3, "payoff_incorrect": -4}
    pd.testing.assert_frame_equal(read_trials(table), table)


SAME = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "quoted": joined(ROWS, quoting=csv.QUOTE_ALL),
    "decimal commas": joined(edited(lambda cell: cell.replace(".", ",")), delimiter=";"),
    "tabs": joined(ROWS, delimiter="\t"),
    "trailing column": CLEAN.replace("\n", ",\n"),
    "a long recording": joined([[*ROWS[0], "gaze"], *([*row, "x" * 200_000] for row in ROWS[1:])]),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,,\n"),
    "title": "My experiment\n\n" + CLEAN,
    "letter case": CLEAN.upper(),
    "3.0 for 3": joined(edited(lambda cell: f"{cell}.0" if cell.isdigit() else cell)),
    "direction marks": joined(edited(lambda cell: f"\u200f{cell}\u200e")),
    "shuffled": joined([ROWS[0], *ROWS[:0:-1]]),
    "percent": CLEAN.replace("0.45", "45%"),
    "other headers": CLEAN.replace("participant", "Subject ID").replace("cost", "hint_cost"),
    "words": CLEAN.replace(",1,R", ",hint,R").replace("0,0,,", "0,answer,,"),
    **{word: joined(edited(lambda cell, w=word: cell or w)) for word in ("None", "null", "NA")},
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_saving_a_file_another_way_changes_nothing(read, text):
    pd.testing.assert_frame_equal(read(text), read(CLEAN))


def test_readings_are_told_apart_by_their_diacritics(read):
    spelled = edited(lambda cell: {"R1": KATABA, "R2": f"\u200f{KUTUB}"}.get(cell, cell))
    rows = [[*ROWS[0], "reading1", "reading2"], *([*row, KATABA, KUTUB] for row in spelled[1:])]
    pd.testing.assert_frame_equal(read(joined(rows)), read(CLEAN))
    rows[2][7] = "كتب"
    with pytest.raises(ValueError, match="row 3, column 'response'"):
        read(joined(rows))


def test_a_psychopy_file(read):
    text = """\ufeff\
cue,prior,cost,context,trials.thisRepN,trials.thisN,start.keys,ask.keys,pick.keys,pick.corr,corrAns,participant,
,,,,,,space,,,,,3,
strong,0.5,0.25,R2,0,1,,h,right,1,right,3,
weak,0.6,0,R1,0,2,,a,left,0,right,3,
strong,0.45,0.1,R1,0,3,,None,None,0,left,3,
strong,0.5,0.1,R1,0,4,,h,None,0,left,3,
,,,,,,,,,,,3,
"""
    columns = {"asked": "ask.keys", "response": "pick.keys", "correct": "pick.corr"}
    codes = {"hint": "h", "answer": "a", "R1": "left", "R2": "right"}
    table = read(text, columns=columns | {"planned_hint": "context"}, codes=codes)
    pd.testing.assert_frame_equal(table, read(CLEAN))
    with pytest.raises(ValueError, match=r"row 4, column 'context'.*planned_hint"):
        read(text, columns=columns | {"hint": "context"}, codes=codes)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_jspsych_file(read, numbered):
    header = "trial_index,subject_id,task,stimulus,response,cue,prior,cost,hint,intended,trial"
    screens = [["welcome", "<p>Hello,\nreader</p>", "0", *[""] * 6]]
    for _, trial, cue, prior, cost, asked, hint, response, intended in ROWS[1:]:
        button = {"1": "0", "0": "1", "": "null"}[asked]
        screens.append(["fixation", "+", "null", *[""] * 5, trial])
        screens.append(["choice", "bank", button, cue, prior, cost, "", "", trial])
        if hint:
            screens.append(["hint", "river", "null", "", "", "", hint, "", trial])
        button = {"R1": "0", "R2": "1", "": "null"}[response]
        screens.append(["reading", "bank", button, "", "", "", "", intended, trial])
    rows = [header.split(","), *([i, "3", *screen] for i, screen in enumerate(screens))]
    table = read(
        joined([row if numbered else row[:-1] for row in rows], quoting=csv.QUOTE_ALL),
        columns={"asked": "response@task=choice", "response": "response@task=reading"},
        codes={"hint": 0, "answer": 1, "R1": 0, "R2": 1},
    )
    pd.testing.assert_frame_equal(table, read(CLEAN))


def test_a_folder_names_participants_by_file_and_feedback_gives_the_reading(tmp_path):
    for name in ("p10", "p2"):
        (tmp_path / f"{name}.csv").write_text("asked,hint,response,correct\nno,,1,0\nyes,2,2,1\n")
    table = read_trials(tmp_path)
    assert table["participant"].tolist() == ["p2", "p2", "p10", "p10"]
    assert table["intended"].tolist() == ["R2"] * 4


def test_blocks_order_trials_and_only_drops_practice(read):
    rows = ["block,trial,phase,asked,hint,response,intended", "0,,practice,0,,1,1"]
    rows += ["10,1,main,0,,2,1", "9,2,main,0,,1,2", "9,1,main,0,,1,1"]
    table = read("\n".join(rows), only={"phase": "main"})
    assert list(zip(table["block"], table["trial"], strict=True)) == [("9", 1), ("9", 2), ("10", 1)]
    with pytest.raises(ValueError, match=r"row 2, column 'trial'.*--only"):
        read("\n".join(rows))


def test_one_participants_named_blocks_leave_anothers_in_numeric_order(read):
    rows = ["participant,block,asked,hint,response,intended", "a,2,0,,1,1", "a,1,0,,1,1"]
    rows += ["b,warm-up,0,,1,1", "b,main,0,,1,1"]
    assert read("\n".join(rows))["block"].tolist() == ["1", "2", "warm-up", "main"]


def test_a_participant_called_na_is_not_merged_into_another(read):
    def trials_of(*names):
        rows = [f"{who},{trial},0,,1,1" for trial, who in enumerate(names)]
        return read("\n".join(["participant,trial,asked,hint,response,intended", *rows]))

    with pytest.raises(ValueError, match=r"row 4, column 'participant'.*'NA' means no value"):
        trials_of("JB", "JB", "NA", "NA")
    assert trials_of("JB", "NA", "NA")["participant"].tolist() == ["JB"] * 3


def test_a_file_that_is_too_large_is_refused_unread(tmp_path):
    with (tmp_path / "p.csv").open("wb") as file:
        file.truncate(500_000_001)
    with pytest.raises(ValueError, match="past the limit of 500,000,000"):
        read_trials(tmp_path)


def test_a_file_of_too_many_short_lines_is_refused_unparsed(read):
    with pytest.raises(ValueError, match="2,500,001 lines, past the limit"):
        read("asked\n" + "0\n" * 2_500_000)


def test_another_encoding_is_read_when_named(read, tmp_path):
    pd.testing.assert_frame_equal(read(CLEAN, encoding="utf-16", name="u.csv"), read(CLEAN))
    with pytest.raises(ValueError, match=r"u\.csv is not utf-8 text.*--encoding"):
        read_trials(tmp_path / "u.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3,5,weak,0.5,0,0,R1,R1,R1", "'hint': a hint is recorded, but none was asked for"),
        ("3,5,weak,0.5,0,1,,R1,R1", "'asked': a hint was asked for, but none is recorded"),
        ("3,5,weak,55,0,0,,R1,R1", "'prior': '55' must lie between 0 and 1"),
        ("3,5,weak,1,0,0,,R1,R2", "'prior': this prior rules out R2"),
        ("3,5,weak,,0,0,,R1,R2", "'prior': this trial has no value"),
        ("3,5,weak,0.5,inf,0,,R1,R2", "'cost': 'inf' is not a number"),
        ('3,5,weak,0.5,"1,000",0,,R1,R2', "'cost': '1,000' could be a decimal or thousands"),
        ("3,5,weak,0.5,0,2,,R1,R2", "'asked': '2' is not one of"),
        ("3,5,weak,0.5,0,0,,0,R2", "'response': '0' is not one of"),
        ("3,2,weak,0.6,0,0,,R1,R2", "'asked': this participant's trial was already given at"),
        ("3,2,weak,0.6,0,,,R2,R2", "'response': row 3 gives this trial 'R1', not 'R2'"),
        ("3,5,weak,0,5,0,0,,R1,R2", "10: the header has only 9 columns"),
    ],
)
def test_an_inconsistent_row_is_refused_with_its_place(read, row, message):
    with pytest.raises(ValueError, match=rf"p\.csv, row 6, column {message}"):
        read(CLEAN + row)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        (CLEAN.splitlines()[0], {}, "has no trial"),
        (CLEAN.replace("asked", "key"), {}, "no column for 'asked'.*--column asked=HEADER"),
        (CLEAN.replace("cue", "Prior"), {"columns": {"prior": "PRIOR"}}, "could hold the same"),
        (CLEAN, {"columns": {"asked": "key"}}, "has no column 'key'"),
        (CLEAN, {"columns": {"colour": "cue"}}, "no field 'colour'"),
        (CLEAN, {"codes": {"R1": "f", "R2": "f"}}, "'f' cannot mean R1 and R2"),
        ("asked,hint,response,intended\n0,,0,2", {"codes": {"R1": 0, "R2": 1}}, "'2' is not one"),
        ("asked,hint,response,intended,correct\n0,,1,2,1", {}, "column 'correct'.*at odds"),
        ("asked,hint,response,intended,payoff_incorrect\n0,,1,2,4", {}, "loss as a negative"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


def test_a_participant_in_two_files_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(CLEAN)
    with pytest.raises(ValueError, match=r"b\.csv, row 2.*already given at.*a\.csv, row 2"):
        read_trials(tmp_path)


def test_text_never_becomes_a_formula(tmp_path):
    table = pd.DataFrame({"id": ["=1+1", "@x", KATABA], "value": [-1.5, 2, 3]})
    write_sheet(table, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    assert lines == ["id,value", "'=1+1,-1.5", "'@x,2", f"{KATABA},3"]


def test_a_design_is_read_and_checked(tmp_path):
    path = tmp_path / "design.csv"
    path.write_text("Validity;Cost\n0,9;0,2\n0,5;0\n")
    assert read_design(path)[["cue", "cost", "prior"]].values.tolist() == [
        ["validity 0.9", 0.2, 0.5],
        ["validity 0.5", 0.0, 0.5],
    ]
    for text, message in [
        ("validity\n95", "row 2, column 'validity'"),
        ("validity,cots\n1,0", "cots"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_design(path)
