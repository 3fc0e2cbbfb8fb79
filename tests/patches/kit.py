from contextlib import contextmanager


@contextmanager
def hooked(variable, hook):
    """Make `hook` the current hook. A patch cannot be removed, but is idle outside the block."""
    token = variable.set(hook)
    try:
        yield hook
    finally:
        variable.reset(token)
