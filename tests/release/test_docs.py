"""The docs name tests that exist, and every command and flag."""

import re
from pathlib import Path

from cachefs.cli.main import app

CHECKOUT = Path(__file__).parents[2]


def test_every_test_that_the_docs_cite_exists():
    sources = "".join(path.read_text() for path in CHECKOUT.glob("tests/**/test_*.py"))
    docs = "".join(path.read_text() for path in CHECKOUT.glob("docs/*.md"))
    cited = set(re.findall(r"`(test_\w+)`", docs))
    assert cited
    assert cited - set(re.findall(r"def (test_\w+)", sources)) == set()


def test_every_command_and_flag_is_documented():
    page = (CHECKOUT / "docs/commands.md").read_text()
    for name, command in app.commands.items():
        assert f"cachefs {name} " in page
        flags = [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
        assert [flag for flag in flags if flag not in page] == []
