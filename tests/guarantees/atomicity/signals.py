"""Real signals from Linux's POSIX timers, which also fire while compiled code runs."""

import ctypes
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple

_GUARANTEES_DIRECTORY = Path(__file__).parents[1]
_SIGEV_THREAD_ID = 4


class _SignalEvent(ctypes.Structure):
    """C's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 11),
    )


class _TimerSpec(ctypes.Structure):
    """C's `struct itimerspec`."""

    _fields_ = (
        ("interval", ctypes.c_long * 2),
        ("seconds", ctypes.c_long),
        ("nanoseconds", ctypes.c_long),
    )


class SignalTimer:
    """A one-shot timer that sends a signal to the thread that created it.

    A signal sent to the process may be delivered to any thread, and Python sees it late if that thread is
    waiting for a CPU.
    """

    def __init__(self, signal_number):
        self._library = ctypes.CDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        event = _SignalEvent(signal=signal_number, notify=_SIGEV_THREAD_ID, thread=threading.get_native_id())
        if self._library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "timer_create failed")

    def start(self, delay):
        seconds, nanoseconds = divmod(max(round(delay * 1e9), 1), 10**9)
        self._set_time(_TimerSpec(seconds=seconds, nanoseconds=nanoseconds))

    def stop(self):
        """Disarm the timer, and return whether it had not yet fired."""
        remaining = self._set_time(_TimerSpec())
        return bool(remaining.seconds or remaining.nanoseconds)

    def _set_time(self, spec):
        previous = _TimerSpec()
        self._library.timer_settime(self._id, 0, ctypes.byref(spec), ctypes.byref(previous))
        return previous


class CallResult(NamedTuple):
    """The outcome of a call. `was_signal_lost` means that a signal was sent, but nothing was raised."""

    error: BaseException | None
    was_signal_lost: bool = False

    @property
    def was_raised_in_package(self):
        """Whether the traceback of `error`, or of its context, includes code outside tests/guarantees."""
        error = self.error
        while error is not None:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            if any(_GUARANTEES_DIRECTORY not in Path(frame.f_code.co_filename).parents for frame in frames):
                return True
            error = error.__context__
        return False


class Interrupter:
    """A runner of calls that sends each one or two signals, whose handler raises an exception."""

    def __init__(self, signal_number):
        self._first_timer = SignalTimer(signal_number)
        self._second_timer = SignalTimer(signal_number)

    def run_call(self, call, model, delay, second_delay=None):
        # Two signals raise at most two exceptions, so two nested `try` blocks catch them all.
        try:
            try:
                if second_delay is not None:
                    self._second_timer.start(second_delay)
                self._first_timer.start(delay)
                call(model)
                return CallResult(None, was_signal_lost=not self._stop_timers())
            except BaseException as error:
                self._stop_timers()
                return CallResult(error)
        except BaseException as error:
            self._stop_timers()
            return CallResult(error)

    def _stop_timers(self):
        self._second_timer.stop()
        was_armed = self._first_timer.stop()
        time.sleep(1e-5)  # A pending signal is handled here.
        return was_armed
