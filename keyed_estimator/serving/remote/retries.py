"""When to try a call again, and for how long."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from keyed_estimator.core.errors import ServerError, UsageError

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_USUAL_RETRY_SECONDS = 3.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_STOP_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Retries:
    """A policy. A call and all its retries end within the larger of the two times.

    Attributes:
        timeout: Seconds for one attempt.
        retry_for: Seconds to go on after the first failure. None means 3, or `timeout` if less.
        stop: Is asked during each pause. Once it says True, the last failure is raised.
    """

    timeout: float = 30.0
    retry_for: float | None = None
    stop: Callable[[], bool] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 1e6:
            raise UsageError(f"timeout must be some seconds, up to 1e6, but is {self.timeout!r}.")
        if self.retry_for is not None and not self.retry_for >= 0:
            raise UsageError(f"retry_for must be 0 or more seconds, but is {self.retry_for!r}.")

    def call(
        self, attempt: Callable[[float], _T], is_transient: Callable[[ServerError, float], bool]
    ) -> _T:
        """Calls `attempt` until it succeeds. Both functions are given the seconds they may take."""
        window = self.retry_for
        if window is None:
            window = min(_USUAL_RETRY_SECONDS, self.timeout)
        give_up = end = time.monotonic() + max(self.timeout, window)
        pause = _FIRST_PAUSE
        while True:
            try:
                return attempt(self._seconds_until(end))
            except ServerError as error:
                give_up = min(give_up, time.monotonic() + window)
                # Jitter keeps the workers of a job from coming back all at once.
                resume = time.monotonic() + pause * random.uniform(0.5, 1)
                if resume + _FIRST_PAUSE > give_up:
                    raise
                if not is_transient(error, self._seconds_until(end)):
                    raise
                if pause == _FIRST_PAUSE:
                    level = logging.WARNING if window > _USUAL_RETRY_SECONDS else logging.DEBUG
                    _log.log(level, "%s is %s. Retrying for %g s.", error.url, error.status, window)
                if not self._sleep_until(resume):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _seconds_until(self, end: float) -> float:
        return min(self.timeout, max(end - time.monotonic(), _FIRST_PAUSE))

    def _sleep_until(self, moment: float) -> bool:
        """Returns False if told to stop."""
        while not (self.stop and self.stop()):
            if (left := moment - time.monotonic()) <= 0:
                return True
            time.sleep(min(left, _STOP_POLL_SECONDS))
        return False
