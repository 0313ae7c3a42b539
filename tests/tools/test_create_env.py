import asyncio
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.helpers import ROOT


def test_python_loads_the_environments_own_cpp_library_as_it_starts(tmp_path):
    library = Path(sys.prefix, "lib/libstdc++.so.6")
    if not library.exists():
        pytest.skip("this is not a conda environment on Linux")
    (site := tmp_path / "lib/python3.12/site-packages").mkdir(parents=True)
    (tmp_path / "lib" / library.name).symlink_to(library)

    def is_loaded():
        """`-S` keeps the real environment's own site folder out."""
        script = (
            f"import site; site.addsitedir({str(site)!r}); print(open('/proc/self/maps').read())"
        )
        maps = subprocess.check_output([sys.executable, "-S", "-c", script], text=True)
        return str(library.resolve()) in maps

    assert not is_loaded()
    runpy.run_path(str(ROOT / "tools/create_env.py"))["prefer_own_cpp_library"](tmp_path)
    assert is_loaded()


def test_triton_is_told_of_the_environments_compiler(tmp_path):
    (site := tmp_path / "lib/python3.12/site-packages").mkdir(parents=True)
    runpy.run_path(str(ROOT / "tools/create_env.py"))["offer_own_compiler"](tmp_path)
    script = f"import os, site; site.addsitedir({str(site)!r}); print(os.environ['CC'])"
    for given, used in (({}, tmp_path / "bin/gcc"), ({"CC": "clang"}, "clang")):
        printed = subprocess.check_output(
            [sys.executable, "-S", "-c", script], env=given, text=True
        )
        assert printed == f"{used}\n"


def test_a_solve_that_fails_ends_in_one_line(tmp_path, monkeypatch):
    rattler = mock.Mock(solve=mock.AsyncMock(side_effect=LookupError("No candidates\n for torch")))
    del rattler.exceptions  # as in the real package, that module has to be imported
    monkeypatch.setitem(sys.modules, "rattler.exceptions", mock.Mock(SolverError=LookupError))
    monkeypatch.setitem(sys.modules, "rattler", rattler)
    create = runpy.run_path(str(ROOT / "tools/create_env.py"))["create"]
    with pytest.raises(SystemExit, match=r"^error: .*environment\.yml: No candidates for torch$"):
        asyncio.run(create(ROOT / "environment.yml", tmp_path, cuda=True))
