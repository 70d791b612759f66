"""What Python 3.15 has built in, for the code that bridge.py writes for 3.14."""

import builtins

__all__ = ["WithTypePackages", "defer_import", "frozendict", "sentinel"]


class frozendict(dict):
    def __hash__(self):
        return hash(frozenset(self.items()))

    def refuse(self, *_, **__):
        raise TypeError("a frozendict cannot be changed")

    __setitem__ = __delitem__ = clear = pop = popitem = setdefault = update = refuse

    def __or__(self, other):
        return frozendict(dict(self) | other)

    __ior__ = __or__


class sentinel:
    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name


class WithTypePackages(tuple):
    """Holds the given packages, and every package in their `types`."""

    def __contains__(self, name):
        return super().__contains__(name.partition(".types")[0])


class DeferredImports(dict):
    """A module's built-ins. Python looks here for a name that the module lacks, and that runs its imports."""

    def __init__(self, namespace):
        super().__init__(vars(builtins))
        self.namespace = namespace
        self.statements = {}

    def __missing__(self, name):
        imported = {}  # apart, so that no other thread sees a package before its submodules
        for statement in self.statements[name]:
            exec(statement, imported)
        return self.namespace.setdefault(name, imported[name])


def defer_import(namespace, name, statement):
    """Run `statement` when a function first uses `name`. So fcntl, termios and the extras need not exist."""
    if not isinstance(namespace["__builtins__"], DeferredImports):
        namespace["__builtins__"] = DeferredImports(namespace)
    namespace["__builtins__"].statements.setdefault(name, []).append(statement)
