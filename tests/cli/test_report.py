"""From runs by overrides, and from files as spreadsheets save them, to the paper's table."""

import csv
import io
import json
import re
import shutil
from itertools import combinations

import pytest
from matplotlib.figure import Figure

from tests.support.helpers import command, evaluate
from token_adapter.cli import report as report_command
from token_adapter.io.spreadsheets import csv_bytes
from token_adapter.io.writing import Outputs
from token_adapter.study.plot import plot_score
from token_adapter.study.rows import read_tables

ADAPTER = "MODEL.TOKEN_ADAPTER"
SPAN = f"{ADAPTER}.L_B", 1, f"{ADAPTER}.L_M", 3
# As the first format has them.
FORMAT_1 = """\
METHOD,STAGE,L_B,L_M,L_A,R_H,R_W,RP_H,RP_W,ENCODER_R,DEC_LAYERS,SCALE_TEST,ZOOM,PRECISION,box AP,\
mask AP,PQ,mIoU,prompted mIoU,GFLOPs,im/s,GFLOPs of,setting,dataset,images,IMS_PER_BATCH,WEIGHTS,\
hardware,format
paper,3,15,3,0,0.3,0.3,0.9,1,0,0,1,False,fp32,,58.25,,,,380.5,2.5,the backbone at 1152 x 1152,\
"paper, stage 3, L_b 15, L_m 3, r 0.3 x 0.3",tiny_scenes,5,1,café.pth,a CPU,1
,,,0,,,,,,0,0,1,False,fp32,,60.5,,,,410.07,2,the backbone at 1152 x 1152,\
unreduced,tiny_scenes,5,1,café.pth,a CPU,1
,,,0,,,,,,0,0,1,False,fp32,,11.3,,,,410.07,4,the backbone at 1152 x 1152,\
unreduced,tiny_scenes,5,1,café.pth,a CPU,1
"""
FORMAT_1_TABLE = [
    ["setting", "mask AP", "GFLOPs (backbone at 1152 x 1152)", "im/s (evaluation)", "speed-up"],
    ["unreduced; row 3", "60.50", "410.07", "2.00", "1.00"],
    ["paper, stage 3, L_b 15, L_m 3, r 0.3 x 0.3", "58.25 (-2.25 ?)", "380.50", "2.50", "1.25"],
    ["unreduced; row 4", "11.30 (-49.20 ?)", "410.07", "4.00", "2.00"],
]


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(report_command, "plot_score", lambda *_: None)


def reported(path, *words):
    """Return the cells of the Markdown table."""
    command("report", path, "--output", path.parent / "report", *words)
    lines = (path.parent / "report/table.md").read_text().splitlines()
    rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]
    return [[cell.strip() for cell in row] for row in rows]


def resaved(text, delimiter=",", decimal_mark=".", encoding="utf-8"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\r\n").writerows(
        [re.sub(r"^(\d+)\.(\d+)$", rf"\1{decimal_mark}\2", cell) for cell in line]
        for line in csv.reader(io.StringIO(text))
    )
    return file.getvalue().encode(encoding)


@pytest.fixture(scope="module")
def runs(trained_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    changes = SPAN, (), ("INPUT.MIN_SIZE_TEST", 48), ("INPUT.SCALE_TEST", 0.5)
    for overrides in (*changes, (*SPAN, f"{ADAPTER}.RP_H", 0.5, "TEST.DETECTIONS_PER_IMAGE", 3)):
        evaluate(trained_config, folder, *overrides)
    return folder / "runs.csv"


def test_a_row_says_all_that_differs(runs):
    rows = list(csv.DictReader(runs.open()))
    assert [row["INPUT.MIN_SIZE_TEST"] for row in rows] == ["96", "96", "48", "96", "96"]
    assert [row["TEST.DETECTIONS_PER_IMAGE"] for row in rows] == ["20", "20", "20", "20", "3"]
    heading, *table = reported(runs)
    span = "paper, stage 3, L_b 1, L_m 3, r 0.3 x 0.3"
    assert [row[0] for row in table] == [
        "unreduced",
        span,
        "unreduced; MIN_SIZE_TEST 48",
        "input x 0.5",
        f"{span}; DETECTIONS_PER_IMAGE 3; RP_H 0.5",
    ]
    plain, reduced, resized, scaled, _ = (row[heading.index(FORMAT_1_TABLE[0][2])] for row in table)
    assert float(plain) > float(reduced) > float(scaled) and resized == "-"
    assert len(list(runs.parent.glob("report/plot.*.p[nd][gf]"))) == 8


def test_separate_runs_get_the_intervals_and_gflops_that_compare_gives(
    runs, trained_config, tmp_path, no_plots
):
    settings = "--setting", "L_B=1,L_M=3", "--setting", "SCALE=0.5"
    command("compare", "--config", trained_config, *settings, "--output", tmp_path)
    compared = json.loads((tmp_path / "compare.json").read_text())["results"]
    by_name = {row.name: row for row in read_tables(runs, {})[""]}
    assert len(compared) == 3 and by_name["input x 0.5"].scores["PQ"].margin > 0
    for expected in compared:
        row = by_name[expected["setting"]]
        assert float(row.columns["GFLOPs"]) == pytest.approx(expected["gflops"], rel=1e-5)
        assert row.columns["GFLOPs of"] == expected["gflops_of"]
        for score, change in expected["scores"].items():
            figures = [change[part] for part in ("score", "change", "low", "high")]
            assert [*row.scores[score]] == pytest.approx(figures, abs=1e-3)


def test_other_images_under_one_name_are_another_dataset(runs, tmp_path):
    (images,) = {row["image set"] for row in csv.DictReader(runs.open())}
    (path := tmp_path / "runs.csv").write_text(runs.read_text().replace(images, "set-other", 1))
    with pytest.raises(SystemExit, match=f"mixes datasets.*set-other and {images}"):
        reported(path)


def test_a_file_without_its_resamples_has_no_intervals(runs, tmp_path, no_plots):
    _, _, reduced, *_ = reported(shutil.copy(runs, tmp_path / "runs.csv"))
    assert reduced[1].endswith(" ?)")
    assert "no interval" in (tmp_path / "report/table.tex").read_text()


@pytest.mark.parametrize(
    "saved",
    [
        FORMAT_1.encode(),
        resaved(FORMAT_1, ";", ",", "utf-8-sig"),
        resaved(FORMAT_1, ";", ",", "cp1252"),
        resaved(FORMAT_1, "\t", ",", "utf-16"),
        resaved(FORMAT_1, ",", ","),
        resaved(FORMAT_1, ";", ",").replace(b"11,3", b"11.3"),  # a row that was added afterwards
        resaved(FORMAT_1 + ",,,\n\nmy notes\n"),
    ],
    ids="plain semicolons windows unicode quoted mixed notes".split(),  # noqa: SIM905
)
def test_the_first_format_opens_whole_however_it_was_saved(saved, tmp_path, no_plots):
    (path := tmp_path / "runs.csv").write_bytes(saved)
    assert reported(path) == FORMAT_1_TABLE
    assert read_tables(path, {})[""][0].columns["WEIGHTS"] == "café.pth"


def test_a_new_row_keeps_every_cell_and_the_files_spelling(tiny_config, tmp_path, no_plots):
    noted = FORMAT_1.replace("CPU,1\n", "CPU,1,v1.10\n", 1)  # under no heading
    (path := tmp_path / "runs.csv").write_bytes(resaved(noted, ";", ",", "cp1252"))
    before = list(csv.reader(path.open(encoding="cp1252"), delimiter=";"))
    result = evaluate(tiny_config, tmp_path)
    *after, added = csv.reader(path.open(encoding="cp1252"), delimiter=";")
    assert [new[: len(old)] for old, new in zip(before, after, strict=True)] == before
    assert [cell for cell in added if re.fullmatch(r"\d+\.\d+", cell)] == []
    score = added[after[0].index("mIoU")].replace(",", ".")
    assert float(score) == pytest.approx(result["sem_seg"]["mIoU"], abs=1e-4)
    *_, last = reported(path)
    assert "MIN_SIZE_TEST 96" in last[0] and last[-1] == "-"  # on another machine


@pytest.mark.parametrize(
    "text, message",
    [
        ("day,km\n1,2\n", "not a table of Token Adapter's: it has no column im/s"),
        ("\x89PNG\x00\x00", "not a table of Token Adapter's|not a CSV file"),
        (FORMAT_1.partition("\n")[0], "no row with a setting and a score"),
        (FORMAT_1.replace("tiny_scenes", "coco", 1), "mixes datasets.*coco and tiny_scenes"),
        (FORMAT_1.replace(",5,1,", ",100,1,", 1), "mixes datasets.*--only images=5"),
        (FORMAT_1.replace("60.5", "1 May"), "row 3: mask AP must be a number, got '1 May'"),
        (FORMAT_1.replace("CPU,1", "CPU,3"), "format 3: update"),
    ],
    ids="foreign binary empty datasets images date newer".split(),  # noqa: SIM905
)
def test_a_bad_file_is_refused_with_its_cause(text, message, tmp_path):
    (path := tmp_path / "runs.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        reported(path)
    assert not (tmp_path / "report").exists()


def test_a_run_without_a_time_is_no_baseline_and_the_table_says_so(tmp_path, no_plots):
    (path := tmp_path / "runs.csv").write_text(FORMAT_1.replace("410.07,2,", "410.07,,"))
    assert [row[-1] for row in reported(path)[1:]] == ["1.00", "0.62", "-"]
    assert "need both rows' im/s" in (tmp_path / "report/table.tex").read_text()


def test_only_picks_one_dataset(tmp_path, no_plots):
    (path := tmp_path / "runs.csv").write_text(FORMAT_1.replace(",5,1,", ",100,1,", 1))
    assert reported(path, "--only", "images=5") == [FORMAT_1_TABLE[row] for row in (0, 1, 3)]


def test_text_stays_text(tmp_path, no_plots):
    names = r"[1] \hline 5% a_b --", '=HYPERLINK("a,b")', "a|b\n<c>"
    rows = [{"setting": name, "PQ": -1.5, "im/s": 1.0, "hardware": "<b>&"} for name in names]
    (path := tmp_path / "runs.csv").write_bytes(csv_bytes([rows[0] | {"@x": "007"}, *rows[1:]]))
    header, _, formula, lines = csv.reader(path.open())
    assert (header[-1], formula[:2], lines[0]) == ("'@x", [f"'{names[1]}", "-1.5"], "a|b <c>")
    assert [row[0] for row in reported(path)[2:]] == [names[1], r"a\|b \<c>"]
    assert r"\<b>&" in (tmp_path / "report/table.md").read_text()
    latex = (tmp_path / "report/table.tex").read_text()
    assert r"{[}1{]} \textbackslash{}hline 5\% a\_b -{}- & $-$1.50 &" in latex
    assert r"\textless{}b\textgreater{}\&" in latex


def test_forty_rows_at_one_point_have_labels_apart_and_markers_of_their_own(tmp_path, monkeypatch):
    rows = [
        {"setting": f"$ {'a long name, ' * (n % 9)}{n}", "family": "a", "PQ": 50.0, "im/s": 1.0}
        for n in range(40)
    ]
    (path := tmp_path / "runs.csv").write_bytes(csv_bytes(rows))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, p, **_: (figures.append(f), save(f, p)))
    plot_score(read_tables(path, {})[""], "PQ", Outputs(tmp_path), ["plot.png"])
    (figure,), (legend,) = figures, figures[0].legends
    boxes = [text.get_window_extent() for text in legend.texts]
    assert len(boxes) == 40 and all(figure.bbox.contains(box.x0, box.y0) for box in boxes)
    assert not any(a.overlaps(b) for a, b in combinations([*boxes, figure.axes[0].bbox], 2))
    assert len({(line.get_marker(), line.get_fillstyle()) for line in legend.legend_handles}) == 40
