import math
import sys
from itertools import count

from ranklink._async.steps import Changes


def test_a_waiter_is_woken_wherever_another_announcement_was_overtaken():
    """At one instruction after another, `announce` gives way to a second one and to a waiter."""
    for point in count():
        changes, waiting = Changes(), []
        steps = changes.until(lambda: False, math.inf)
        instructions = count()

        def trace(frame, event, _, state=(point, changes, waiting, steps, instructions)):
            point, changes, waiting, steps, instructions = state
            frame.f_trace_opcodes = True
            if event == "opcode" and next(instructions) == point:
                changes.announce()
                waiting.append(next(steps)[0])
            return trace

        sys.settrace(trace)
        try:
            changes.announce()
        finally:
            sys.settrace(None)
        if not waiting:
            break
        changes.announce()
        assert waiting[0].is_set, point
    assert point > 3
