import io

import tqdm.std

from token_adapter.io.progress import progress


def test_a_log_file_gets_a_few_whole_lines(monkeypatch):
    now, log = [0.0], io.StringIO()
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    for _ in progress(range(600), "outer", file=log):
        for _ in progress(range(5), "inner", file=log, leave=False):
            now[0] += 0.2
    lines = log.getvalue().split("\n")
    assert len(lines) == 6 and lines.pop() == ""
    assert all(line.startswith("outer") and line.isprintable() for line in lines)


def test_a_terminal_gets_a_bar():
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    assert list(progress(range(3), file=terminal)) == [0, 1, 2]
    assert "\r" in terminal.getvalue() and "3/3" in terminal.getvalue()
