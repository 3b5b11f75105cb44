"""Importing repositories, and matching a checkpoint's hashes to --code."""

import subprocess
import sys
from pathlib import Path

import pytest

from candle_cli.errors import CandleError
from candle_cli.runtime.user_code import find_code, import_object, open_source
from candle_cli.storage.hashing import file_hash


@pytest.fixture(autouse=True)
def _own_sys_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


RETURN = "\ndef owner():\n    return NAME\n"
# Each has the main file first, and last the file that defines NAME.
REPOSITORIES = {
    "beside": {"model.py": f"from blocks import NAME{RETURN}", "blocks.py": ""},
    "from the root": {"net/main.py": f"from net.parts import NAME{RETURN}", "net/parts.py": ""},
    "another package": {
        "models/archs/net.py": f"import utils.names\nNAME = utils.names.NAME{RETURN}",
        "utils/names.py": "",
    },
    "relative": {"models/net.py": f"from .layers import *{RETURN}", "models/layers.py": ""},
    "two dots": {"src/nets/a.py": f"from ..common import NAME{RETURN}", "src/common.py": ""},
    "from its package": {"nets/a.py": f"from . import NAME{RETURN}", "nets/__init__.py": ""},
    "in a function": {
        "model.py": "def owner():\n    import blocks\n    return blocks.NAME",
        "blocks.py": "",
    },
    "computed": {
        "model.py": "import importlib\nowner = lambda: importlib.import_module('ops' + '.a').NAME",
        "ops/a.py": "",
    },
    "a library's name": {
        "yaml/archs/net.py": f"from yaml.registry import NAME{RETURN}",
        "yaml/registry.py": "",
    },
    "sys.path": {
        "model.py": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\n"
        f"from blocks import NAME{RETURN}",
        "lib/blocks.py": "",
    },
    "dots in names": {"v1.2/net.v2.py": f"from blocks import NAME{RETURN}", "v1.2/blocks.py": ""},
}


@pytest.mark.parametrize("files", REPOSITORIES.values(), ids=REPOSITORIES)
def test_two_repositories_with_the_same_names_each_get_their_own_modules(files):
    main, last = files
    for owner in ("ann", "bob"):
        write(owner, files | {last: f"NAME = {owner!r}", "train.py": "raise SystemExit"})
    functions = [import_object(f"{owner}/{main}:owner") for owner in ("ann", "bob")]
    assert [function() for function in functions] == ["ann", "bob"]
    recorded = open_source(f"bob/{main}").files().hashes.values()
    assert set(recorded) == {file_hash(Path("bob", name)) for name in files}
    assert not {"model", "blocks", "net", "models", "utils"} & sys.modules.keys()

    Path("bob", last).write_text("NAME = 'eve'")
    assert import_object(f"bob/{main}:owner")() == "eve"


def test_a_module_runs_once_and_in_the_order_that_python_runs_it():
    log = "import log\nlog.order.append({!r})\n".format
    write(
        ".",
        {
            "log.py": "order = []",
            "pkg/__init__.py": log("pkg") + "from .a import X",
            "pkg/a.py": log("a") + "X = 1\nfrom pkg.sub import b",
            "pkg/sub/__init__.py": log("sub"),
            "pkg/sub/b.py": log("b") + "from ..a import X",
            "pkg/net.py": log("net") + "import pkg.sub.b as b\norder = lambda: log.order",
        },
    )
    script = "import pkg.net; print(*pkg.net.order())"
    expected = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert import_object("pkg/net.py:order")() == import_object("pkg.net:order")() == expected


def test_a_package_that_fails_is_passed_over_until_a_name_in_it_is_needed():
    write(
        ".",
        {
            "kit/__init__.py": "import absent_library\nVERSION = 1",
            "kit/registry.py": "NAME = 'kit'",
            "kit/net.py": f"from kit.registry import NAME{RETURN}",
            "kit/other.py": f"from kit import VERSION as NAME{RETURN}",
        },
    )
    assert import_object("kit/net.py:owner")() == "kit"
    with pytest.raises(CandleError, match=r"(?s)absent_library.*__init__.py, line 1.*pip install"):
        import_object("kit/other.py:owner")


def test_a_file_that_needs_nothing_of_its_package_does_not_run_it():
    write(".", {"kit/__init__.py": "open('imported', 'w')", "kit/net.py": f"NAME = 1{RETURN}"})
    found = find_code("kit/net.py:owner", ["."])
    assert (found.get("owner")(), list(found.files().paths)) == (1, ["kit/net.py"])
    assert not Path("imported").exists()


def test_line_endings_are_no_change(recorded):
    main = Path("bob/net/main.py")
    main.write_bytes(main.read_bytes().replace(b"\n", b"\r\n"))
    assert open_source(str(main)).files().hashes == recorded[1]


def test_a_folder_of_logs_or_the_file_itself_hides_no_library():
    import yaml

    write("a", {"yaml/run/saved.py": "", "net.py": "import yaml\nlibrary = lambda: yaml"})
    write("b", {"yaml.py": "import yaml\nlibrary = lambda: yaml"})
    assert import_object("a/net.py:library")() is import_object("b/yaml.py:library")() is yaml


@pytest.mark.parametrize("given", ["typo", "no/such folder"])
def test_code_that_does_not_exist_is_named(given):
    with pytest.raises(CandleError, match=f"no Python file, folder or module called {given}"):
        find_code("net.py:Net", [given])


def test_a_file_that_exits_on_import_is_named():
    write(".", {"net.py": "import sys\nsys.exit(2)"})
    with pytest.raises(CandleError, match=r"SystemExit: 2 .*net.py, line 2"):
        import_object("net.py:Net")


@pytest.fixture
def recorded():
    """What a checkpoint holds of bob's code. ann's differs only in a file that it imports."""
    main = "open('imported', 'w')\nfrom net.parts import Net"
    for owner in ("ann", "bob"):
        write(owner, {"net/main.py": main, "net/parts.py": f"Net = {owner!r}"})
    code = open_source("bob/net/main.py")
    return code.main_file, code.files().hashes


@pytest.mark.parametrize(
    "code", [["ann/net/main.py", "bob/net/main.py"], ["bob", "ann"], ["."], ["ann", "bob/net"]]
)
def test_code_is_matched_by_its_hashes_without_running_it(recorded, code):
    found = find_code("ann/net/main.py:Net", code, *recorded)
    assert (found.root.folder, found.main_file) == (Path("bob").resolve(), "net/main.py")
    assert not Path("imported").exists()


def test_a_renamed_file_is_found_in_a_folder(recorded):
    Path("bob/net/main.py").rename("bob/net/final.py")
    assert find_code("net/main.py:Net", ["."], *recorded).file.name == "final.py"


def test_a_choice_that_the_hashes_leave_open_is_refused(recorded):
    Path("bob/net/parts.py").write_text("Net = 'edited'")
    with pytest.raises(CandleError, match=r"could be from ann.* or from bob"):
        find_code("net/main.py:Net", ["ann", "bob"], *recorded)


def test_a_checkpoint_cannot_reach_outside_the_folder(recorded):
    for main_file in ("../bob/net/main.py", str(Path("bob/net/main.py").resolve())):
        Path("empty").mkdir(exist_ok=True)
        with pytest.raises(CandleError, match="never run code on their own"):
            find_code(f"{main_file}:Net", ["empty"], main_file, recorded[1])
        assert len(open_source("ann/net/main.py").files(also=[main_file]).paths) == 2
