"""The Jinja sandbox for chat templates. A checkpoint's template is a stranger's program."""

from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from time import thread_time
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from runtime.core import limits
from runtime.core.errors import TemplateLimitError

_deadline: ContextVar[float] = ContextVar("deadline")


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox stops neither endless loops nor huge strings, so this one does."""

    intercepted_binops = frozenset(["*", "**"])

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.filters.update(_timed=_timed, _sized=_sized)
        self.globals.update(dict=_DictMaker(), namespace=_make_namespace)

    def bounded_template(self, source: str) -> Template:
        """Each loop watches the time, and each assignment the size of its value."""
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _filtered(loop.iter, "_timed")
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _filtered(assignment.node, "_sized")
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _check_time()  # macros can recurse
        return _sized(super().call(context, function, *map(_sized, arguments), **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for base, count in ((left, right), (right, left))[: 2 if operator == "*" else 1]:
            if isinstance(count, int) and isinstance(base, Sized):
                _check_size(len(base) * count)
            elif isinstance(count, int) and isinstance(base, int):
                more = count if operator == "**" else 1
                _check_size(base.bit_length() * more, most=1 << 16)
        return super().call_binop(context, operator, left, right)


def run(template: Template, variables: dict[str, Any]) -> str:
    # The thread's own CPU time, so that a busy machine does not fail a sound template.
    _deadline.set(thread_time() + limits.MAX_TEMPLATE_SECONDS)
    parts, size = [], 0
    for part in template.generate(variables):
        parts.append(part)
        size += len(part)
        _check_size(size)
    return "".join(parts)


def _check_time() -> None:
    if thread_time() > _deadline.get():
        raise TemplateLimitError(
            f"The chat template ran for more than {limits.MAX_TEMPLATE_SECONDS} seconds."
        )


def _check_size(size: int, most: int = limits.MAX_TEMPLATE_CHARACTERS) -> None:
    if size > most:
        raise TemplateLimitError(f"The chat template made a value whose size is over {most:,}.")


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@pass_context  # or Jinja would run it once, at compile time, on a constant list
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _sized(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would let a template change its inputs."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)


class _PublicNamespace(Namespace):
    """Python looks up attributes such as `__class__` here, so a template may not set them."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"A namespace cannot have the attribute {name!r}.")
        super().__setitem__(name, value)


def _make_namespace(*items: Any, **named: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*items, **named).items():
        namespace[name] = value
    return namespace
