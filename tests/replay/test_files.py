"""Reading and writing workloads."""

import csv
import gzip
import io
import os
import pickle
import threading
from pathlib import Path

import pytest

from dtensor_cp.replay import Row, Workload, _reader, _writer

SAMPLES = Path(__file__).parents[2] / "samples"
HEADER = "comm_type,comm_group,comm_group_size,msg_size,stage,dst,src,additional,_elapsed_time,algbw,busbw,count"
CLEAN = f"""\
{HEADER}
CommType.broadcast,CommGroup.tp_group,2,4096,init,None,1,,None,None,None,1
CommType.epoch_end,None,None,0,,None,None,,None,None,None,1
CommType.computation,None,None,((16 1 8) (8 4)),forward.é,None,None,,1500000,None,None,1
CommType.isend,CommGroup.pp_group,1,4096,forward,None,None,send_next,None,None,None,1
CommType.reduce,CommGroup.ep_dp_group,None,1,backward,3,None,overlap,None,None,None,1
CommType.barrier,CommGroup.all,4,0,step,None,None,,None,None,None,1
"""
ROWS = [
    Row("broadcast", "tp", 4096, stage="init", group_size=2, root=1),
    Row("epoch_end"),
    Row("computation", shapes=[[16, 1, 8], [8, 4]], stage="forward.é", seconds=0.0015),
    Row("isend", "pp", 4096, stage="forward", group_size=1, direction="send_next"),
    Row("reduce", "ep_dp", 1, stage="backward", root=3, overlap=True),
    Row("barrier", "all", stage="step", group_size=4),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("w.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return Workload.load("w.csv")

    return load


def rewritten(change=list, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(change, csv.reader(CLEAN.splitlines())))
    return text.getvalue()


SAVED_AS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "latin-1 in a comment": "# café\n".encode("latin-1") + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";").replace("4096", "4096,0"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": rewritten(quoting=csv.QUOTE_ALL),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Our job; second try,,\nExported, 1 May\n\n[rank0 ~ rank127]\n" + CLEAN,
    "title that names an operation": "all_reduce\n" + CLEAN,
    "comments": CLEAN.replace("\nCommType.isend", "\n# a note, or two\nCommType.isend"),
    "case": CLEAN.replace(HEADER, HEADER.upper()).replace("CommType.isend", "COMMTYPE.ISend"),
    "order": rewritten(lambda cells: cells[::-1]),
    "more columns": rewritten(lambda cells: ["note", *cells, ""]),
    "no prefixes": CLEAN.replace("CommType.", "").replace("CommGroup.", "").replace("p_group", "p"),
    "floats": CLEAN.replace("4096", "4096.0").replace(",2,", ",2.0,"),
    "exponents": CLEAN.replace("4096", "4.096E+03"),
    "thousands": CLEAN.replace("4096", '"4,096"'),
    "empty for None": CLEAN.replace("None", ""),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(load, form):
    assert load(SAVED_AS[form]) == Workload(ROWS)


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[SAVED_AS["gzip"]], daemon=True).start()
    assert Workload.load(pipe) == Workload(ROWS)


@pytest.mark.parametrize(
    ("old", "new", "line", "column"),
    [
        ("CommType.isend", "CommType.gossip", 5, "comm_type"),
        ("CommGroup.tp_group", "CommGroup.xp_group", 2, "comm_group"),
        ("CommGroup.tp_group", "None", 2, "comm_group"),
        ("CommGroup.pp_group", "CommGroup.dp_group", 5, "comm_group"),
        (",2,4096", ",0,4096", 2, "comm_group_size"),
        *((",2,4096", f",2,{size}", 2, "msg_size") for size in ("-8", "1.5", "4 KB", "", "inf")),
        (",2,4096", ",2,1.03667E+10", 2, "msg_size"),
        (",2,4096", ",2," + "9" * 5000, 2, "msg_size"),
        ("(8 4)", "(9 4)", 4, "msg_size"),
        ("((16 1 8) (8 4))", "(__import__('os'))", 4, "msg_size"),
        ("1500000", "-1", 4, "_elapsed_time"),
        ("1500000", "1e30", 4, "_elapsed_time"),
        ("init,None,1", "init,None,2", 2, "src"),
        ("send_next", "recv_next", 5, "additional"),
        ("send_next", "", 5, "additional"),
        ("overlap", "sideways", 6, "additional"),
        ("overlap,None,None,None,1", "overlap,None,None,None,3", 6, "count"),
        ("backward,", "back,ward,", 6, "13"),
        (",0,step,None,None,,None,None,None,1\n", ",0", 7, "stage"),
        ("init,", '"init,', 2, "stage"),
        ("\nCommType.isend", "\nstray words\nCommType.isend", 5, "comm_type"),
        ("comm_type,", "kind,", 1, "comm_type"),
        ("additional", "aditional", 1, "additional"),
        ("busbw", "msg_size", 1, "msg_size"),
        (HEADER, f"{CLEAN.splitlines()[1]}\n{HEADER}", 1, "comm_type"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_by_file_line_and_column(load, old, new, line, column):
    assert old in CLEAN
    with pytest.raises(ValueError, match=f"^w.csv, line {line}, column {column}: ") as caught:
        load(CLEAN.replace(old, new))
    assert len(str(caught.value)) < 400 and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([1]), "is a pickle.*Use the CSV"),
        (gzip.compress(pickle.dumps([1], 2)), "is a pickle"),
        (b"PK\x03\x04", "Save it as CSV"),
        (SAVED_AS["gzip"][:-20], "damaged or cut short"),
        (CLEAN.encode("latin-1"), "line 4, column stage: is not UTF-8"),
        (b"", "found no header"),
        (HEADER, "no rows follow"),
        (CLEAN.replace(",", ";").replace("4096", "4,000"), "decimals or thousands"),
        (CLEAN.replace(",", ";").replace("4096", "4.000"), "decimals or thousands"),
        ("[dtensor_cp workload version 2]\n" + CLEAN, "has version 2"),
        (f"[pp_stage0]\n{CLEAN}[pp_stage2]\n{CLEAN}", "pp_stage1 is due"),
        (gzip.compress(b"\n" * 5_000_001), "past the limit of 512 MiB of text or 5,000,000 lines"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_other_files_are_refused(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


def test_the_limit_counts_unpacked_bytes(load, monkeypatch):
    monkeypatch.setattr(_reader, "MAX_BYTES", len(SAVED_AS["gzip"]) + 1)
    with pytest.raises(ValueError, match="past the limit"):
        load(SAVED_AS["gzip"])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ("0 1 / 2", "square"),
        ("m7", "no earlier row"),
        ("0*999999999", "limit is 4,096"),
        ("0 -1 / 1 0", "whole numbers"),
    ],
)
def test_a_bad_matrix_is_refused(load, splits, message):
    with pytest.raises(ValueError, match=f"line 2, column splits: .*{message}"):
        load(f"comm_type,comm_group,msg_size,splits\nall_to_all,cp,0,{splits}\n")


def test_a_logs_times_are_milliseconds(load):
    log = CLEAN.replace("1500000", "1.5").replace("step,None,None,,None", "step,None,None,,0.25")
    assert load(log) == Workload(ROWS)


def test_stages_come_from_sections_or_from_files(load):
    other = CLEAN.replace("init", "other")
    joined = load(f"[ pp_stage1: [rank2, rank3] ]\n{other}[ pp_stage0: [rank0, rank1] ]\n{CLEAN}")
    assert [rows[0].stage for rows in joined.stages] == ["init", "other"]
    assert load(CLEAN + "\ufeff" + other) == joined
    Path("a").write_text(CLEAN, "utf-8"), Path("b").write_text(other, "utf-8")
    assert Workload.load("a", "b") == joined


def test_a_workload_that_aicb_can_hold_is_written_in_its_format(tmp_path):
    Workload(ROWS).save(tmp_path / "w.csv")
    assert (tmp_path / "w.csv").read_text("utf-8") == CLEAN


@pytest.mark.parametrize("name", ["context_parallel", "data_parallel", "pipeline"])
def test_the_samples_are_written_back_unchanged(tmp_path, name):
    Workload.load(SAMPLES / f"{name}.csv").save(tmp_path / "w.csv.gz")
    written = gzip.decompress((tmp_path / "w.csv.gz").read_bytes())
    assert written == (SAMPLES / f"{name}.csv").read_bytes()
    assert os.listdir(tmp_path) == ["w.csv.gz"]


def test_a_large_matrix_is_written_once(tmp_path):
    dense = [[4096 * (i * j % 97) for j in range(256)] for i in range(256)]
    ring = [[2**20 * (j == (i + 1) % 256) for j in range(256)] for i in range(256)]
    times = [i / 3000 for i in range(256)]
    rows = [Row("all_to_all", "cp", splits=one, wait_after=1) for one in (dense, ring)]
    workload = Workload([*rows, Row("computation", seconds=times)] * 20)
    workload.save(tmp_path / "w.csv")
    limit = csv.field_size_limit()
    assert Workload.load(tmp_path / "w.csv") == workload
    assert csv.field_size_limit() == limit
    assert (tmp_path / "w.csv").stat().st_size < 600_000


@pytest.mark.parametrize("label", ["=1+1", "+a", "-a", "@a", "'=a", "'a", 'a,"b"\nc', "<b>$x$"])
def test_a_label_stays_text(tmp_path, label):
    workload = Workload([Row("barrier", stage=label)])
    workload.save(tmp_path / "w.csv")
    with open(tmp_path / "w.csv", newline="") as file:
        assert next(csv.DictReader(file))["stage"][0] not in "=+-@"
    assert Workload.load(tmp_path / "w.csv") == workload


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "w.csv").write_text("old")
    with pytest.raises(KeyError), _writer.writing_text(path) as file:
        file.write("new")
        raise KeyError
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["w.csv"]


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        (dict(operation="all_reduce"), "group"),
        (dict(operation="all_reduce", group="dp", size=1.5), "size"),
        (dict(operation="all_reduce", group="dp", splits=[[1]]), "splits"),
        (dict(operation="all_to_all", group="cp", splits=[[1]], group_size=2), "splits"),
        (dict(operation="all_to_all", group="cp", splits=[[-1]]), "splits"),
        (dict(operation="all_reduce", group="cp", subgroup="half"), "subgroup"),
        (dict(operation="all_reduce", group="all", subgroup="block:2"), "subgroup"),
        (dict(operation="computation"), "shapes"),
        (dict(operation="computation", seconds=float("nan")), "seconds"),
    ],
)
def test_a_row_in_memory_keeps_the_same_rules(arguments, field):
    with pytest.raises(ValueError, match=f"^{field}: "):
        Row(**arguments)


def test_a_number_that_could_not_be_saved_is_refused(load):
    with pytest.raises(ValueError, match="line 2, column msg_size: is too large"):
        load(CLEAN.replace("4096", "1e999"))
