"""Ends a run that has stopped making progress, and says who is behind."""

import ctypes
import json
import os
import sys
import threading
import time
import traceback
from contextlib import suppress

from lockstep.distributed.group import Group

TICK = 0.25
ROLL_CALL = 5.0  # seconds that the other ranks get to answer


class Pulse(ctypes.Structure):
    """What a launcher needs to know about a process that is too frozen to report itself."""

    _fields_ = (("beats", ctypes.c_int64), ("under_way", ctypes.c_bool), ("ended", ctypes.c_bool))


pulse = Pulse()  # a worker replaces it with one in memory that it shares with its launcher


class Watchdog:
    """A thread that ends the process once `progress` has not been called for `timeout` seconds."""

    def __init__(self, group: Group, timeout: float | None) -> None:
        self.group, self.timeout = group, timeout
        self.busy: dict[int, str] = {}  # the threads that are running a replica
        self._doing, self._idle = "", 0.0
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def progress(self, doing: str) -> None:
        """Note a sign of life. The first one starts the clock, so start-up and downloads do not count."""
        self._doing, self._idle = doing, 0.0
        if self._thread is None and self.timeout:
            self._stopped.clear()
            pulse.under_way = True
            self._thread = threading.Thread(None, self._watch, "watchdog", (threading.get_ident(),), daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None:
            self._stopped.set()
            self._thread.join()
        self._thread, pulse.under_way = None, False

    def _watch(self, main_thread: int) -> None:
        # Ticks are counted and no clock is read, so a job that was suspended as a whole goes on afterwards.
        while not self._stopped.wait(TICK):
            self._idle = 0.0 if _compiling() else self._idle + TICK
            if self.timeout and self._idle >= self.timeout:
                self._end(main_thread)

    def _end(self, main_thread: int) -> None:
        frames = sys._current_frames()
        threads = dict(self.busy) or {main_thread: ""}
        where = f"Rank {self.group.rank}" if self.group.size > 1 else "The run"
        own = "\n".join(
            f"{name or where} is behind, at {self._doing}:\n{''.join(traceback.format_stack(frames[thread], 12))}"
            for thread, name in threads.items()
        )
        report = [own]
        if self.group.size > 1:
            # In a thread, because the store blocks when its host is the one that froze, and so can a GPU's driver.
            caller = threading.Thread(target=self._roll_call, args=(own, report), daemon=True)
            caller.start()
            caller.join(3 * ROLL_CALL)
        self.group.report_failure(
            f"no progress for {self.timeout:g} s.\n{''.join(report)}"
            "If one step can really take this long, raise `timeout`."
        )
        pulse.ended = True
        os._exit(1)

    def _roll_call(self, own: str, report: list[str]) -> None:
        """All ranks run out of time together. Those that are not waiting for the others are behind."""
        with suppress(RuntimeError):
            if waiting := self.group.waiting:
                report[:] = ["Rank 0 or its machine does not answer: it is stopped, frozen or cut off.\n"]
            store = self.group.store.clone()
            store.set(f"stall {self.group.rank}", json.dumps("" if waiting else own))
            keys = [f"stall {rank}" for rank in range(self.group.size)]
            deadline = time.monotonic() + ROLL_CALL
            while not store.check(keys) and time.monotonic() < deadline:
                time.sleep(TICK)
            answers = [
                json.loads(store.get(key))
                if store.check([key])
                else f"Rank {rank} is behind and does not answer: it is stopped, frozen or cut off.\n"
                for rank, key in enumerate(keys)
            ]
            network = (
                f"Every rank waits for the network, at {self._doing}. Check the links between the machines, and "
                "between the GPUs: NCCL_DEBUG=INFO shows which ones NCCL uses.\n"
            )
            report[:] = answers if any(answers) else [network]


def _compiling() -> bool:
    """torch.compile can take minutes, and is start-up even though it happens inside a step."""
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    if compiler is None or not hasattr(compiler, "compile_lock"):
        return False
    free = compiler.compile_lock.acquire(blocking=False)
    if free:
        compiler.compile_lock.release()
    return not free
