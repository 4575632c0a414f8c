"""The rules of ownership, held by reading the source.

Each rule takes the parsed modules by their paths under cachefs/, and yields what breaks it.
"""

import ast
import collections
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "cachefs"
MOST_COLLABORATORS = 6
NOT_COLLABORATORS = {
    *("Config", "Spawn", "None", "bool", "int", "float", "str", "bytes", "Path", "Attrs", "Who"),
    *("Sequence", "Collection", "list", "tuple", "dict", "set", "frozenset"),
}
# A descriptor learns its path from the open file that adopts it. This list may only shrink.
KNOWN_SETTERS = ["source/descriptors.py: Descriptor.follow"]
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def find(kinds, tree):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def classes(modules):
    return [(path, cls) for path, tree in modules.items() for cls in find(ast.ClassDef, tree)]


def methods(cls):
    return {node.name: node for node in cls.body if isinstance(node, FUNCTIONS)}


def parameters(function):
    """The names in each parameter's annotation."""
    found = {}
    for arg in find(ast.arg, function.args):
        if arg.arg != "self":
            found[arg.arg] = set(re.findall(r"\w+", ast.unparse(arg.annotation or arg)))
    return found


def package(path):
    return path.split("/")[0]


def is_own(attribute):
    return ast.unparse(attribute.value) == "self"


def stores(tree):
    return [node for node in find(ast.Attribute, tree) if not isinstance(node.ctx, ast.Load)]


def assignments(tree):
    """Each attribute that is assigned, with its value."""
    for node in find((ast.Assign, ast.AnnAssign), tree):
        for target in getattr(node, "targets", None) or [node.target]:
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = zip(target.elts, node.value.elts, strict=False)
            yield from (pair for pair in pairs if isinstance(pair[0], ast.Attribute))


def fields(cls):
    declared = {node.target.id for node in cls.body if isinstance(node, ast.AnnAssign)}
    return declared | {node.attr for node in stores(cls) if is_own(node)}


def stated_types(function, module):
    """The classes of its variables, where a constructor or an annotation in the module says."""
    results = {f.name: ast.unparse(f.returns) for f in find(FUNCTIONS, module) if f.returns}
    types = parameters(function)
    bound = [(node.targets[-1], node.value) for node in find(ast.Assign, function)]
    bound += [(node.optional_vars, node.context_expr) for node in find(ast.withitem, function)]
    for name, value in bound:
        if isinstance(name, ast.Name) and isinstance(value, ast.Call):
            called = ast.unparse(value.func).removeprefix("self.")
            if (made := results.get(called, called).split(".")[-1])[0].isupper():
                types[name.id] = set(re.findall(r"\w+", made))
    return types


def packages_with_no_docstring(modules):
    for path, tree in modules.items():
        if path.endswith("__init__.py") and not ast.get_docstring(tree):
            yield path


def classes_with_no_docstring(modules):
    for path, cls in classes(modules):
        if cls.name[0] != "_" and "__init__" in methods(cls) and not ast.get_docstring(cls):
            yield f"{path}: {cls.name}"


def classes_with_too_many_collaborators(modules):
    for path, cls in classes(modules):
        if init := methods(cls).get("__init__"):
            taken = [name for name, kind in parameters(init).items() if kind - NOT_COLLABORATORS]
            if len(taken) > MOST_COLLABORATORS:
                yield f"{path}: {cls.name} takes {taken}"


def fields_assigned_from_another_package(modules):
    """Where the code does not state an object's class, any class with such a field may be it."""
    owners = collections.defaultdict(list)
    for path, cls in classes(modules):
        for field in fields(cls):
            owners[field].append((cls.name, package(path)))
    ours = {cls.name for _, cls in classes(modules)}
    for path, tree in modules.items():
        for function in find(FUNCTIONS, tree):
            foreign = [node for node in stores(function) if not is_own(node)]
            types = stated_types(function, tree) if foreign else {}
            for node in foreign:
                stated = types.get(ast.unparse(node.value))
                if stated and not stated & ours:
                    continue  # a library's object
                exact = {home for name, home in owners[node.attr] if name in (stated or ())}
                homes = exact or {home for _, home in owners[node.attr]}
                if homes and package(path) not in homes:
                    yield f"{path}:{node.lineno}: {ast.unparse(node)} belongs to {sorted(homes)}"


def callables_assigned_to_another_object(modules):
    hooks = {
        ast.unparse(node.target).removeprefix("self.")
        for _, cls in classes(modules)
        for node in find(ast.AnnAssign, cls)
        if "Callable" in ast.unparse(node.annotation)
    }
    for path, tree in modules.items():
        functions = {
            f"{prefix}{function.name}"
            for function in find(FUNCTIONS, tree)
            for prefix in ("", "self.")
            if not function.decorator_list  # which leaves properties out
        }
        for target, value in assignments(tree):
            if not is_own(target):
                text = ast.unparse(value)
                is_made = re.match(r"lambda\b|(functools\.)?partial\(", text)
                if is_made or text in functions or target.attr in hooks:
                    yield f"{path}:{target.lineno}: {ast.unparse(target)}"


def methods_that_keep_a_callable(modules):
    """A setter is a patch too. One that another method undoes is a loan, as of a lock's holder."""
    for path, cls in classes(modules):
        later = [method for name, method in methods(cls).items() if name != "__init__"]
        kept = [
            (method, target, ast.unparse(value))
            for method in later
            for target, value in assignments(method)
            if value
        ]
        cleared = {target.attr for _, target, value in kept if value == "None"}
        for method, target, value in kept:
            if "Callable" in parameters(method).get(value, ()) and target.attr not in cleared:
                yield f"{path}: {cls.name}.{method.name}"


def errors_that_are_dropped_unseen(modules):
    """A handler that takes any OSError, and neither looks at it nor raises, also hides our bugs."""

    def takes_any(kinds):
        return any(name.id in ("OSError", "Exception") for name in find(ast.Name, kinds))

    for path, tree in modules.items():
        for node in find((ast.Call, ast.ExceptHandler), tree):
            if isinstance(node, ast.Call):
                is_blind = ast.unparse(node.func).endswith("suppress") and takes_any(node)
            else:
                is_blind = node.type and takes_any(node.type) and not node.name
            if is_blind and not find(ast.Raise, node):
                yield f"{path}:{node.lineno}"


OWNED = "class Node:\n def __init__(self): self.state = 0"
HOOKED = "class A:\n hook: Callable[[], None]\n def keep(self, f: Callable): self.hook = f"
BREACHES = [
    (packages_with_no_docstring, {"a/__init__.py": "# a comment"}),
    (classes_with_no_docstring, {"a/x.py": OWNED}),
    (
        classes_with_too_many_collaborators,
        {"a/x.py": "class A:\n def __init__(self, a: A, b: B, c: C, d, e, *, f, g: list[G]): pass"},
    ),
    (fields_assigned_from_another_package, {"a/x.py": OWNED, "b/x.py": "def f(): g().state += 1"}),
    (
        fields_assigned_from_another_package,
        {
            "a/x.py": OWNED,
            "b/x.py": "class B:\n state: int\n def f(self, n: Node): n.state, _ = 1, 2",
        },
    ),
    (callables_assigned_to_another_object, {"a/x.py": "def f(a): a.done = lambda: 0"}),
    (callables_assigned_to_another_object, {"a/x.py": "def f(self, a): a.done = self.f"}),
    (callables_assigned_to_another_object, {"a/x.py": HOOKED, "a/y.py": "a.hook = b.c"}),
    (methods_that_keep_a_callable, {"a/x.py": HOOKED}),
    (errors_that_are_dropped_unseen, {"a/x.py": "with contextlib.suppress(OSError): f()"}),
    (errors_that_are_dropped_unseen, {"a/x.py": "try: f()\nexcept (KeyError, OSError): pass"}),
]
RULES = list(dict.fromkeys(rule for rule, _ in BREACHES))


@pytest.fixture(scope="module")
def modules():
    paths = sorted(SOURCE.rglob("*.py"))
    assert len(paths) > 100
    return {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in paths}


@pytest.mark.parametrize("rule", RULES)
def test_the_source_has_no(modules, rule):
    known = KNOWN_SETTERS if rule is methods_that_keep_a_callable else []
    assert list(rule(modules)) == known


@pytest.mark.parametrize(("rule", "files"), BREACHES)
def test_a_breach_is_found(rule, files):
    assert len(list(rule({path: ast.parse(code) for path, code in files.items()}))) == 1
