"""Changes what the stock Trainer's methods find, for the length of one call."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(owner: object, **attributes: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
