"""The ranks of a run, and every way in which they talk."""

import io
import pickle
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.messages import UsageError

# The watchdog decides what a stall is. A backend that gave up first could not name the rank.
BACKEND_TIMEOUT = timedelta(days=7)
GRACE = 2.0  # seconds that failing ranks give each other
SMALL_MESSAGE, LARGE_MESSAGE = 2**10, 2**16


class PeerLostError(RuntimeError):
    """Another rank is gone. This is the echo of a fault, not the fault."""


class Group:
    """A group of one, unless the ranks have met."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None) -> None:
        self.rank, self.size, self.store = rank, size, store
        self.waiting = False  # inside a collective, so not the rank that is behind
        self.traffic: Counter[str] = Counter()
        # Decisions travel on gloo whatever the device, so that they never wait for a GPU.
        self._control: Any = dist.new_group(backend="gloo", timeout=BACKEND_TIMEOUT) if size > 1 else None
        self._capacity = SMALL_MESSAGE
        self._work: Any = None

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value, in one collective unless a value is unusually large."""
        if self.size == 1:
            return [value]
        buffer = io.BytesIO()
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump((topic, value))
        message = buffer.getvalue()
        framed = self._gather(len(message).to_bytes(8, "big") + message[: self._capacity], 8 + self._capacity)
        longest = max(int.from_bytes(frame[:8], "big") for frame in framed)
        if longest > self._capacity:
            messages = self._gather(message, longest)
            if longest <= LARGE_MESSAGE:  # every rank sees the same lengths, so all grow alike
                self._capacity = min(2 * longest, LARGE_MESSAGE)
        else:
            messages = [frame[8:] for frame in framed]
        pairs = [(topic, value) if rank == self.rank else pickle.loads(data) for rank, data in enumerate(messages)]
        if any(other != topic for other, _ in pairs):
            places = "; ".join(f"rank {rank} is at {other}" for rank, (other, _) in enumerate(pairs))
            raise UsageError(
                f"The ranks took different paths: {places}. "
                "Call save_checkpoint, all_gather, barrier and trainer.log_dir on every rank, and not inside a step."
            )
        return [value for _, value in pairs]

    def broadcast(self, topic: str, value: Any, source: int = 0) -> Any:
        return self.exchange(topic, value if self.rank == source else None)[source]

    def share(self, tensors: list[Tensor]) -> None:
        """Overwrite tensors with rank 0's, in one collective for each dtype."""
        if self.size == 1:
            return
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1) for tensor in alike])
            with self.collective(flat):
                dist.broadcast(flat, 0)
            for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                tensor.copy_(values.view(tensor.shape))

    def report_failure(self, text: str) -> None:
        """Print the run's first error, and not the others that follow from it."""
        failures, counted = [1], threading.Event()

        def count() -> None:
            with suppress(RuntimeError):
                store = self.store.clone()
                failures[0] = store.add("failures", 1)
                counted.set()
                while failures[0] == 1 and store.add("failures", 0) < self.size:
                    time.sleep(0.02)

        if self.size > 1:
            thread = threading.Thread(target=count, daemon=True)  # the store's host may be the one that is frozen
            thread.start()
            counted.wait(GRACE)
        if failures[0] > 1:
            time.sleep(GRACE)  # an exit would have the launcher end the rank that is printing
            return
        print(f"\nError: {text}", file=sys.stderr, flush=True)
        if self.size > 1:
            thread.join(GRACE)  # ranks that fail alike get to clean up, and still find the store

    @contextmanager
    def collective(self, sent: Tensor) -> Iterator[None]:
        self.traffic.update(collectives=1, bytes=sent.nbytes)
        self.waiting = True
        try:
            yield
        except RuntimeError as error:
            if any(sign in str(error) for sign in ("by peer", "Broken pipe", "remote process exited")):
                raise PeerLostError(f"Rank {self.rank} lost contact with another rank, which has ended.") from error
            raise
        finally:
            self.waiting = False

    def _gather(self, message: bytes, length: int) -> list[bytes]:
        # gloo's own thread fills these, and may not write to inference tensors.
        with torch.inference_mode(False):
            sent = torch.frombuffer(bytearray(message.ljust(length)), dtype=torch.uint8)
            received = torch.empty(self.size, length, dtype=torch.uint8)
            with self.collective(sent):
                # One round, where all_gather takes one per rank. The work is kept: if gloo's thread held it last,
                # that thread would need the interpreter to free it, and abort a script that is just exiting.
                self._work = dist.all_to_all_single(
                    received, sent.repeat(self.size, 1), group=self._control, async_op=True
                )
                self._work.wait()
        return [row.tobytes() for row in received.numpy()]


current = Group()  # one per process, like torch's own default group; `rendezvous.join` replaces it


class _Pickler(pickle.Pickler):
    """Sends tensors as plain bytes. torch's own pickling is slow, and would put them on the sender's GPU."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape), value.is_cuda)


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], on_gpu: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.cuda() if on_gpu else tensor
