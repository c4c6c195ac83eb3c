"""This is not DeepSpeed. It is offloadd's stand-in, which `python -m offloadd run` provides."""

import sys

from offloadd._stand_in import surface

surface.fill(sys.modules[__name__])
