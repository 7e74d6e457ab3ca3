import json

import pytest

from bytelatent.core.errors import UserError
from bytelatent.reporting.record import Record
from bytelatent.system import long_tables
from bytelatent.system.files import read_rows, write_rows
from bytelatent.system.run_folder import RunFolder

ROWS = [{"step": step, "text": "é" * 3000 * (step % 4)} for step in (1, 2, 2, 3, 4, 4)]


@pytest.mark.parametrize("ending", ["\n", "", "\n\n", '\n{"step": 5, "te'])
@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_a_table_reads_the_same_from_either_end_and_is_cut_by_step(ending, line_break, tmp_path):
    folder = RunFolder(tmp_path)
    text = "\n".join(map(json.dumps, ROWS)) + ending
    folder.metrics.write_bytes(text.replace("\n", line_break).encode())
    assert list(long_tables.rows_from(folder.metrics)) == ROWS
    assert [row for row, _ in long_tables.rows_backwards(folder.metrics)] == ROWS[::-1]
    assert long_tables.rows_of_last_step(folder.metrics) == ROWS[-2:]
    for step in (9, 3, 2, 0):
        folder.rewind(step)
        assert read_rows(folder.metrics) == [row for row in ROWS if row["step"] <= step]
        assert folder.metrics.read_bytes()[-1:] in (b"\n", b"")


def test_a_bad_line_is_named_by_its_number(tmp_path):
    (path := tmp_path / "table").write_text('{"step": 1}\n\nnonsense\n{"step": 2}\n')
    with pytest.raises(UserError, match="line 3 is not JSON"):
        long_tables.end_of_step(path, 1)


def test_a_resume_and_its_report_parse_only_a_part_of_a_long_history(tmp_path, monkeypatch):
    folder, parsed, parse = RunFolder(tmp_path), [], long_tables._parse
    write_rows(folder.metrics, ({"step": n, "loss": float(n)} for n in range(1, 60_004)))
    monkeypatch.setattr(long_tables, "_parse", lambda *line: parsed.append(1) or parse(*line))
    folder.rewind(60_000)
    assert len(parsed) == 4

    record = Record.of("long", folder, [])
    assert len(parsed) < 20_000 and len(record.metrics) == 12_001
    assert record.figures == {"step": 60_000, "loss": (54_001 + 60_000) / 2}
