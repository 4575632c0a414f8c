"""The docs name pages, flags and code that exist, and every command, flag and state."""

import re
from pathlib import Path

import draw_states
from cachefs.cli.main import app

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *CHECKOUT.glob("docs/*.md")]
FOR_DEVELOPERS = ("architecture", "design", "formats", "testing")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_only_developers_pages_cite_tests_and_those_exist():
    sources = "".join(path.read_text() for path in CHECKOUT.glob("tests/**/test_*.py"))
    tests = set(re.findall(r"def (test_\w+)", sources))
    for page in PAGES:
        allowed = tests if page.stem in FOR_DEVELOPERS else set()
        assert set(re.findall(r"`(test_\w+)`", page.read_text())) <= allowed, page.name


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", (CHECKOUT / "README.md").read_text()))
    assert listed == {page.name for page in CHECKOUT.glob("docs/*.md")}


def test_the_pages_that_the_code_names_exist():
    for pattern in ("cachefs/**/*.py", "cachefs/**/*.[ch]", "scripts/**/*.py"):
        for path in CHECKOUT.glob(pattern):
            for page in re.findall(r"docs/[\w-]+\.md", path.read_text()):
                assert (CHECKOUT / page).exists(), (path, page)


def test_every_command_line_in_the_docs_has_flags_that_exist():
    docs = "".join(page.read_text() for page in PAGES)
    lines = re.findall(r"(?:^|`|^srun )cachefs ([a-z]+) ([^`#\n]*)", docs, re.MULTILINE)
    lines = [(name, rest) for name, rest in lines if name in app.commands]
    assert {name for name, _ in lines} == set(app.commands)
    for name, rest in lines:
        flags = {flag for p in app.commands[name].params for flag in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])) <= flags, (name, rest)


def test_every_command_and_flag_is_documented():
    page = (CHECKOUT / "docs/commands.md").read_text()
    for name, command in app.commands.items():
        assert f"cachefs {name} " in page
        flags = [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
        assert [flag for flag in flags if flag not in page] == []


def test_the_state_diagram_is_the_table_of_transitions():
    page = draw_states.PAGE.read_text()
    assert page == draw_states.redraw(page), "run: python scripts/draw_states.py"


def test_the_code_that_the_docs_point_to_exists():
    docs = "".join((CHECKOUT / f"docs/{page}.md").read_text() for page in FOR_DEVELOPERS)
    cited = re.findall(r"(?:`([\w.]+)`\s+in\s+)?`(\w+/[\w/]+\.(?:py|c))`", docs)
    assert cited
    for name, path in cited:
        root = CHECKOUT if path.startswith(("scripts/", "tests/")) else CHECKOUT / "cachefs"
        code = (root / path).read_text()
        for part in filter(None, name.split(".")):
            definition = rf"(^|def |class |bool |void ){part}\b"
            assert re.search(definition, code, re.MULTILINE), (name, path)


def test_the_architecture_lists_every_package_with_an_object_that_it_has():
    section = draw_states.PAGE.read_text().partition("## Packages")[2]
    rows = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", section, re.MULTILINE))
    assert set(rows) == {path.parent.name for path in CHECKOUT.glob("cachefs/*/__init__.py")}
    for package, objects in rows.items():
        code = "".join(path.read_text() for path in CHECKOUT.glob(f"cachefs/{package}/*.py"))
        classes = re.findall(r"^class (\w+)", code, re.MULTILINE)
        assert set(re.findall(r"\w+", objects)) <= set(classes), package
