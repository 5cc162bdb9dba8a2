"""A machine of the in-memory network whose programs can sleep, timers and all."""

import asyncio

from layerswarm.sim_net import clock


class _Clock:
    """A `Skew` that can be set back."""

    rate = 1.0
    offset_s = 0.0

    def __iter__(self):
        return iter((self.rate, self.offset_s))


class Laptop:
    """Only what `machine.spawn` starts runs on it."""

    def __init__(self, net, identity=None):
        self.machine = net.add_machine(identity=identity)
        self.machine.skew = _Clock()
        self._overdue = None  # while it sleeps: the timers that have come due
        self._loop = asyncio.get_running_loop()
        self._call_at = self._loop.call_at
        self._loop.call_at = self._set_timer

    def _set_timer(self, when, callback, *arguments, context=None):
        if clock._skew.get() is not self.machine.skew:
            return self._call_at(when, callback, *arguments, context=context)

        def fire():
            if handle.cancelled():
                return
            if self._overdue is not None:
                self._overdue.append(fire)
            elif self._loop.time() < when - 1e-6:
                self._call_at(when, fire, context=context)
            else:
                callback(*arguments)

        context = context or clock.skewed_context(self.machine.skew)
        handle = self._call_at(when, fire, context=context)
        fire.context = context
        return handle

    async def sleep(self, seconds, *, stops_clock):
        """A frozen process sees its clock jump. In a suspended machine it may stand still."""
        self._overdue = []
        self.machine.freeze()
        await asyncio.sleep(seconds)
        if stops_clock:
            self.machine.skew.offset_s -= seconds
        overdue = self._overdue
        self._overdue = None
        for fire in overdue:
            self._loop.call_soon(fire, context=fire.context)
        self._loop.call_soon(self.machine.thaw)
