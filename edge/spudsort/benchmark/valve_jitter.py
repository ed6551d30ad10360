"""Measure the delay of the valve process's pin edges while every core is busy. Drives no real pin."""

import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing

from spudsort.hardware.pins import PinPlan
from spudsort.valves.client import ValveClient
from spudsort.valves.messages import ValveCommand, ValveConfig, ValveStatus
from spudsort.valves.scheduler import PulseLimits
from spudsort.valves.shot import BeltState, Shot, Valve

SPEED_MM_S = 2000
PINS = tuple(range(16))
# The alarm ends the busy loop even if the parent process is killed.
BUSY_LOOP_SCRIPT = "import signal, sys; signal.alarm(int(float(sys.argv[1])))\nwhile True: pass"


def measure_valve_jitter(duration_s: float) -> dict[str, float]:
    """Fire shots for `duration_s`. Returns the edge count, the real-time flag and the delay quantiles in ms."""
    rng = random.Random(0)
    statuses = list[ValveStatus]()
    with ExitStack() as stack:
        for _ in range(os.cpu_count() or 1):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", BUSY_LOOP_SCRIPT, str(duration_s + 5)])
            )
            stack.callback(process.kill)
        client = stack.enter_context(closing(ValveClient(ValveConfig(PinPlan("log", PINS), PulseLimits(0.25, 0.5)))))
        started_s = time.monotonic()
        while (now_s := time.monotonic()) < started_s + duration_s:
            position_mm = SPEED_MM_S * (now_s - started_s)
            start_positions_mm = [position_mm + rng.uniform(300, 500) for _ in range(2)]
            shots = tuple(
                Shot(Valve(rng.choice(PINS), open_s=0.012, close_s=0.008), start_mm, start_mm + 14, start_mm + 42)
                for start_mm in start_positions_mm
            )
            belt_state = BeltState(position_mm, SPEED_MM_S, now_s)
            client.send_message(ValveCommand(armed=True, feed_permitted=True, belt=belt_state, shots=shots))
            statuses += client.pop_statuses()
            time.sleep(1 / 30)
    delays_ms = [1000 * delay_s for status in statuses for delay_s in status.lateness_s]
    percentiles_ms = statistics.quantiles(delays_ms, n=100, method="inclusive")
    quantiles_ms = {"median_ms": percentiles_ms[49], "p99_ms": percentiles_ms[98], "max_ms": max(delays_ms)}
    return {"edges": len(delays_ms), "real_time": statuses[-1].has_real_time_priority} | {
        name: round(value_ms, 3) for name, value_ms in quantiles_ms.items()
    }
