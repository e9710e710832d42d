"""Make Triton's interpreter quicker for the tests, without changing what it computes.

Most of its time goes on working out the same types again at every operation. tests/kernels/test_interpreter.py checks
that the results keep every bit, and tests/test_install.py runs the kernels without any of this.
"""

import dataclasses
import functools
import inspect

originals = []


def shortcuts():
    """Each is an owner, the name of its attribute, and the quicker value."""
    from triton.language import core
    from triton.runtime import interpreter

    builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
    return [
        # It repeats every 32-bit sum and product in 64 bits, for an assertion that only the debug mode makes.
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)),
        (interpreter, "_get_np_dtype", _by_name(interpreter._get_np_dtype)),
        (core.block_type, "__init__", _block_types_once(core.block_type.__init__)),
        (core.tensor, "__init__", _tensor_shapes_once(core.tensor.__init__)),
        (semantic, "broadcast_impl_value", _unless_alike(semantic.broadcast_impl_value)),
        *_patch_language_once_per_launch(interpreter),
    ]


def speed_up():
    for owner, name, value in shortcuts():
        originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)


def _by_name(function):
    """For a function of one type. A type's name spells out its elements and its shape."""
    known = {}

    def remembered(kind):
        if kind.name not in known:
            known[kind.name] = function(kind)
        return known[kind.name]

    return remembered


def _block_types_once(init):
    known = {}

    def remembered(self, element_ty, shape):
        sizes = [getattr(size, "value", size) for size in shape]
        key = element_ty.name, type(shape), *sizes, *map(type, sizes)  # a size of 4.0 must still be refused
        if key not in known:
            init(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key])

    return remembered


def _tensor_shapes_once(init):
    """All that a tensor holds, but for its handle, follows from its type."""
    known = {}

    def remembered(self, handle, type):
        if type.name not in known:
            init(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle)

    return remembered


def _unless_alike(broadcast):
    def quicker(left, right):
        alike = left.type.is_block() and right.type.is_block() and list(left.type.shape) == list(right.type.shape)
        return (left, right) if alike else broadcast(left, right)

    return quicker


def _patch_language_once_per_launch(interpreter):
    """The interpreter replaces the functions of `triton.language` with its own when a kernel is launched.

    It looks for them anew each time, and again at each call of a device function, where they are replaced already.
    """
    patch, launch, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    is_builtin = interpreter.tl.core.is_builtin

    @functools.cache
    def builtins_of(owner):
        return [name for name, _ in inspect.getmembers(owner, is_builtin)]

    def patch_builtins(owner, *rest):
        for name in builtins_of(owner):
            if is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *rest)

    def patch_once(function):
        """What Triton replaces depends only on which of its modules the function's own module has imported."""
        if function.__module__ in seen:
            return None
        seen.add(function.__module__)
        return patch(function)

    def new_launch(*args, **kwargs):
        seen.clear()  # The previous launch has put the originals back.
        return launch(*args, **kwargs)

    return [
        (interpreter, "_patch_builtin", patch_builtins),
        (interpreter, "_patch_lang", patch_once),
        (interpreter.GridExecutor, "__call__", new_launch),
    ]
