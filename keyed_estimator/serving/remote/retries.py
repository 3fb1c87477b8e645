"""Decides when a failed call is tried again, and for how long."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import tenacity

from keyed_estimator.core.errors import ServerError, UsageError

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_DEFAULT_RETRY_SECONDS = 3.0
_SHORTEST_ATTEMPT_SECONDS = 0.05
_STOP_POLL_SECONDS = 0.1
# The jitter keeps the workers of a job from all coming back at the same moment.
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.05, min=0.025, max=2.0)


@dataclass(frozen=True)
class Retries:
    """A retry policy. A call and all its retries end within the larger of the two times.

    Attributes:
        timeout: Seconds for one attempt.
        retry_for: Seconds to keep retrying after the first failure. None means 3, or `timeout` if
            that is less.
        stop: Polled during each pause. When it returns True, the last failure is raised.
    """

    timeout: float = 30.0
    retry_for: float | None = None
    stop: Callable[[], bool] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 1e6:
            raise UsageError(
                f"timeout must be a positive number of seconds up to 1e6, but is {self.timeout!r}."
            )
        if self.retry_for is not None and not self.retry_for >= 0:
            raise UsageError(f"retry_for must be 0 or more seconds, but is {self.retry_for!r}.")

    def call(
        self, attempt: Callable[[float], _T], is_transient: Callable[[ServerError, float], bool]
    ) -> _T:
        """Calls `attempt` until it succeeds. Both functions are given the seconds they may take."""
        window = self.retry_for
        if window is None:
            window = min(_DEFAULT_RETRY_SECONDS, self.timeout)
        last_retry = deadline = time.monotonic() + max(self.timeout, window)
        failure: ServerError

        def seconds_left() -> float:
            return min(self.timeout, max(deadline - time.monotonic(), _SHORTEST_ATTEMPT_SECONDS))

        def should_stop(state: tenacity.RetryCallState) -> bool:
            nonlocal failure, last_retry
            failure = state.outcome.exception()  # type: ignore[assignment, union-attr]
            last_retry = min(last_retry, time.monotonic() + window)
            resume = time.monotonic() + state.upcoming_sleep + _SHORTEST_ATTEMPT_SECONDS
            return resume > last_retry or not is_transient(failure, seconds_left())

        def log_first_retry(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1:
                level = logging.WARNING if window > _DEFAULT_RETRY_SECONDS else logging.DEBUG
                _log.log(level, "%s is %s. Retrying for %g s.", failure.url, failure.status, window)

        def sleep_unless_stopped(seconds: float) -> None:
            resume = time.monotonic() + seconds
            while not (self.stop and self.stop()):
                if (left := resume - time.monotonic()) <= 0:
                    return
                time.sleep(min(left, _STOP_POLL_SECONDS))
            raise failure

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ServerError),
            wait=_BACKOFF,
            stop=should_stop,
            before_sleep=log_first_retry,
            sleep=sleep_unless_stopped,
            reraise=True,
        )
        return retrying(lambda: attempt(seconds_left()))
