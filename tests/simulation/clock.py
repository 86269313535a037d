"""Virtual time, and event loops that share it on one thread."""

import asyncio
import heapq
from collections import deque
from itertools import count

# Each callback takes this long, so that code which spins until a time does reach it.
_STEP = 1e-5
_THREAD_TAKES = 0.002


class Clock:
    """Runs the callbacks of every loop in order, and jumps to the next timer when none is ready."""

    def __init__(self):
        self.now, self.origin = 0.0, 0.0
        """The seconds since the run began, and the Unix time at which it did."""
        self.ready, self.timers, self.serials = deque(), [], count()
        self.loops = []
        """Dead ones stay, since collecting their coroutines would run their `finally` blocks."""
        self.failure = None

    def wall(self):
        return self.origin + self.now

    def fail(self, error):
        """End the run with this error, unless it has failed already."""
        self.failure = self.failure or error

    def run(self, work):
        """Run a coroutine on a new loop, and return its result."""
        main, ready, timers, current = Loop(self).create_task(work), self.ready, self.timers, None
        while not (main.done() or self.failure):
            if timers and (not ready or timers[0][0] <= self.now):
                at, _, loop, handle = heapq.heappop(timers)
                if not (handle.cancelled() or loop.is_dead):
                    self.now = max(self.now, at)
                    ready.append((loop, handle))
                continue
            loop, handle = ready.popleft()
            if loop.is_dead or handle.cancelled():
                continue
            if loop.frozen_until > self.now:
                heapq.heappush(timers, (loop.frozen_until, next(self.serials), loop, handle))
                continue
            if loop is not current:
                asyncio._set_running_loop(current := loop)
            self.now += _STEP
            handle._run()
        asyncio._set_running_loop(None)
        if self.failure:
            raise self.failure
        return main.result()


class _Task(asyncio.Task):
    """A set of these has the same order in every run."""

    def __init__(self, work, serial, **options):
        self._serial = serial
        super().__init__(work, **options)

    def __hash__(self):
        return self._serial


class Loop(asyncio.AbstractEventLoop):
    """One thread of one process. It has no sockets, and once it is dead it runs nothing more."""

    def __init__(self, clock, process=None):
        self._clock, self.process, self._tasks = clock, process, set()
        self.is_dead, self.frozen_until = False, 0.0
        clock.loops.append(self)

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self._clock.ready.append((self, handle))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.TimerHandle(when, callback, arguments, self, context)
        heapq.heappush(self._clock.timers, (when, next(self._clock.serials), self, handle))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._clock.now + delay, callback, *arguments, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        self._tasks.add(task := _Task(coro, next(self._clock.serials), loop=self, **options))
        task.add_done_callback(self._tasks.discard)
        return task

    async def run_in_executor(self, _executor, call, *arguments):
        await asyncio.sleep(_THREAD_TAKES)
        return call(*arguments)

    def start_thread(self, thread):
        """Run a thread's whole work in one step, a moment from now."""
        self.call_later(_THREAD_TAKES, thread.run)

    def call_exception_handler(self, context):
        # A task's lost exception is reported when it is collected, which is at no fixed time.
        if "handle" in context:
            self._clock.fail(context["exception"])

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        """It stays in the heap, and is skipped when it is due."""
