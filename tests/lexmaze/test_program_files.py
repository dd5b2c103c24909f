"""Simulated files, written as PsychoPy, jsPsych, OpenSesame and Gorilla write theirs."""

import pytest

from lexmaze.cli import main
from lexmaze.fitting import read_trials

COLUMNS = {"asked": "ask.keys", "response": "pick.keys", "planned_hint": "context"}
CODES = {"hint": "h", "answer": "a", "R1": "left", "R2": "right"}
WORDS = ["w3", "w1", "w1", "w0"]


def psychopy(rows):
    """Only values with a comma or a line break get quotes, and those inside are not doubled."""
    rows = [{"welcome.started": 0.1}, *rows, {"thanks.started": 9.0}]
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header, *([str(row.get(name, "")) for name in header] for row in rows)]
    quoted = [[f'"{c}"' if "," in c or "\n" in c else c for c in line] for line in lines]
    return "\ufeff" + "".join(",".join(line) + ",\n" for line in quoted)


def trials(more=lambda n: {}, loop="trials", **fixed):
    choice = {"context": "R1", "corrAns": "left", "ask.keys": "h", "pick.keys": "right"}
    return [
        {"word": word, **more(n), **choice, f"{loop}.thisN": n, "participant": "p1", **fixed}
        | more(n)
        for n, word in enumerate(WORDS)
    ]


@pytest.fixture
def read(tmp_path):
    def read_folder(only=None, columns=COLUMNS, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.csv").write_text(text, "utf-8")
        table = read_trials(tmp_path, columns=columns, codes=CODES, only=only)
        assert read_trials(table).equals(table)
        return table

    return read_folder


@pytest.mark.parametrize("loop", ["trials", "main"])
@pytest.mark.parametrize("item", ["trial", "block", "Trial_Number"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_column_of_the_conditions_does_not_reorder_the_trials(read, loop, item, is_sorted):
    rows = trials(lambda n: {item: WORDS[n][1]}, loop)
    rows.sort(key=lambda row: is_sorted and row[item])
    assert read(p=psychopy(rows))["word"].tolist() == WORDS


@pytest.mark.parametrize("outer", ["blocks", "runs"])
def test_blocks_in_a_random_order(read, outer):
    rows = [
        row | {"word": f"{block}{row['word']}"}
        for n, block in enumerate("312")
        for row in trials(block=block, **{f"{outer}.thisN": n})
    ]
    assert read(p=psychopy(rows))["word"].tolist() == [row["word"] for row in rows]


def test_a_row_that_was_copied_is_refused(read):
    with pytest.raises(ValueError, match="already given"):
        read(p=psychopy(trials() + trials()[:1]))


def test_jspsych_variables_do_not_reorder_the_trials(read):
    lines = ["trial_index,task,response,trial,word,context,corrAns"]
    for n, word in enumerate(WORDS):
        lines.append(f"{2 * n},choice,h,{word[1]},{word},R1,left")
        lines.append(
            f"{2 * n + 1},reading,{'left' if n == 2 else 'right'},{word[1]},{word},R1,left"
        )
    columns = {"asked": "response@task=choice", "response": "response@task=reading"}
    table = read(columns=COLUMNS | columns, p="\n".join(lines))
    assert table["word"].tolist() == WORDS
    assert table["response"].tolist() == ["R2", "R2", "R1", "R2"]


@pytest.mark.parametrize("header", ["subject_nr", "Participant Private ID", "person"])
def test_many_people_in_one_file_are_kept_apart_or_that_is_said(read, header):
    text = f"{header},asked,hint,response,intended\n7,0,,1,1\n8,0,,2,1\n"
    table = read(columns={}, all=text)
    is_unknown = header == "person"
    assert table["participant"].tolist() == (["all"] * 2 if is_unknown else ["7", "8"])
    assert ("No participant column" in "".join(table.attrs["notes"])) == is_unknown


@pytest.mark.parametrize(
    "sentence",
    [
        'He said, "she wrote it"',
        '"Yes, no" he said',
        '"Stop',
        '"Stop" he said',
        'a", b',
        'x "y"\nz',
    ],
)
def test_quotes_that_are_not_escaped_change_nothing(read, sentence):
    assert read(p=psychopy(trials(lambda n: {"text": sentence}))).equals(read(p=psychopy(trials())))


def test_quotes_that_can_be_read_in_two_ways_are_refused(read):
    with pytest.raises(ValueError, match=r"line 3: this is not CSV"):
        read(p=psychopy(trials(lambda n: {"first": 'a","b', "second": '"c"d"', "third": '"e"'})))


def test_files_without_trials_are_left_out_and_named(read):
    summary = "word,answer,ask.keys_raw\nw0,left,h\nw1,left,a\n\nextraInfo\nparticipant,p1\n"
    first_press = psychopy([{"ask.keys": "h", "participant": "p3"}])
    table = read(p1=psychopy(trials()), p1_trials=summary, p2=psychopy([]), p3=first_press, p4="")
    assert table["word"].tolist() == WORDS
    names = [note.partition(".csv")[0][-2:] for note in table.attrs["notes"]]
    assert names == ["ls", "p2", "p3", "p4"]
    with pytest.raises(ValueError, match=r"p5\.csv has no column 'pick\.keys'"):
        read(p5=psychopy(trials(participant="p5")).replace("pick.keys", "other.keys"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"session": "9"}, {"session": "10"}),
        (
            {"session": "pre", "date": "2027-01-04_10h00"},
            {"session": "post", "date": "2027-02-01_09h00"},
        ),
    ],
)
def test_sessions_with_blocks_are_read_in_order(read, first, second):
    def session(name, fields):
        blocks = [trials(word=f"{name}{n}", **fields, **{"blocks.thisN": n}) for n in range(2)]
        return psychopy(blocks[0] + blocks[1])

    table = read(a=session("late", second), b=session("early", first))
    assert table["word"][::4].tolist() == ["early0", "early1", "late0", "late1"]


def test_sessions_in_an_unknown_order_are_refused(read):
    with pytest.raises(ValueError, match="numbered session"):
        read(a=psychopy(trials(session="post")), b=psychopy(trials(session="pre")))


def test_keys_saved_as_lists(read):
    def presses(*keys):
        return psychopy(trials(lambda n: {"ask.keys": ["h"], "pick.keys": keys[n % len(keys)]}))

    assert read(p=presses(["left"], []))["response"].fillna("").tolist() == ["R1", "", "R1", ""]
    with pytest.raises(ValueError, match=r"row 3, column 'pick.keys'"):
        read(p=presses(["left", "right"]))


def test_only_keeps_the_rows_where_a_column_is_empty(read, tmp_path):
    files = {"p1": psychopy(trials(loop="practice", word="x") + trials())}
    files["p2"] = psychopy(trials(participant="p2"))
    assert read(only={"practice.thisN": ""}, **files)["word"].tolist() == WORDS * 2
    options = [f"--column={field}={header}" for field, header in COLUMNS.items()]
    with pytest.raises(SystemExit, match=r"has no column 'practise\.thisN'"):
        main(
            [
                "fit",
                str(tmp_path),
                "--out",
                str(tmp_path / "out"),
                *options,
                "--only",
                "practise.thisN=",
            ]
        )
