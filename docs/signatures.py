"""A Griffe extension that gives Equinox modules, such as kernels, their constructors."""

import inspect

import equinox as eqx
import griffe


class Constructors(griffe.Extension):
    """Equinox writes `__init__` on import, so it cannot be read from the source."""

    def on_class(self, *, cls, **kwargs):
        if "__init__" in cls.members or not cls.path.startswith("jaxkern.kernels."):
            return
        real = griffe.dynamic_import(cls.path)
        if not issubclass(real, eqx.Module):
            return
        parameters = [
            griffe.Parameter(
                each.name,
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None if each.default is each.empty else repr(each.default),
            )
            for each in inspect.signature(real.__init__).parameters.values()
            # A kernel fills this field itself, from markers such as `Fixed`.
            if each.name != "marks"
        ]
        init = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", init)
