"""Everything moepatch raises or warns with."""


class MoepatchError(Exception):
    """Base of every error that moepatch raises."""


class OptionError(MoepatchError, ValueError):
    """An argument or a `MOEPATCH_*` variable has a value that moepatch does not accept."""


class PatchError(MoepatchError):
    """A supported target cannot be patched. Raised under `strict=True`, after everything is rolled back."""


class FallbackError(MoepatchError):
    """The chosen backend declined a call. Raised under `strict=True`, in place of running the original code."""


class KernelError(MoepatchError, RuntimeError):
    """A kernel cannot be built or cannot serve the request."""


class MoepatchWarning(UserWarning):
    """Something runs on the original code although moepatch was asked to replace it."""
