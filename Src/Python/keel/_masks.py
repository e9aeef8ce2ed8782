import threading
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _keel

TokenMask: TypeAlias = Callable[[NDArray[np.int32], NDArray[np.bool_]], None]
"""Given the ids generated so far and a True for each token, sets to False those that may not come next."""


class MaskThread(threading.Thread):
    """Runs a caller's mask for the queries of one call, and ends with them."""

    def __init__(self, service: _keel.Service, mask: TokenMask) -> None:
        super().__init__(name="keel mask", daemon=True)
        self.service = service
        self.relay = service.make_relay()
        self.failure: BaseException | None = None
        self._mask = mask

    def run(self) -> None:
        try:
            while (generated := self.relay.take()) is not None:
                allowed = np.ones(self.service.vocabulary, np.bool_)
                if self._mask(np.array(generated, np.int32), allowed) is not None:
                    raise TypeError("a mask must change its second argument in place, and return None")
                self.relay.answer(np.packbits(allowed, bitorder="little").tobytes())
        except BaseException as error:
            self.failure = error
        finally:
            self.relay.close()


def refuse_from_mask(service: _keel.Service) -> None:
    """A model waits for its masks, so one that waited for the model would never return."""
    thread = threading.current_thread()
    if isinstance(thread, MaskThread) and thread.service is service:
        raise RuntimeError("a mask cannot wait for a reply from its own model")
