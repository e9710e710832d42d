"""Make Triton's interpreter quicker for the tests, without changing what it computes.

The interpreter replaces the functions of `triton.language` with its own when a kernel is launched, and then again at
each call of a device function, where they are replaced already. That takes about a third of a kernel test's time.
"""


def patch_language_once_per_launch():
    from triton.runtime import interpreter

    patch, launch, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        """What Triton replaces depends only on which of its modules the function's own module has imported."""
        if function.__module__ in seen:
            return None
        seen.add(function.__module__)
        return patch(function)

    def new_launch(*args, **kwargs):
        seen.clear()  # The previous launch has put the originals back.
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, new_launch
