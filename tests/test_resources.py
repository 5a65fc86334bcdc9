"""Limits, interruption, and what a long-lived process keeps."""

import gc
import signal
import threading
import time
import weakref
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from samples import simulated

import jaxordinal as jo
from jaxordinal.runtime import compilation, devices, threads, tuning
from jaxordinal.sources import resident


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ C(id)", {}, "like an identifier"),
        ("y ~ C(id + 0.5)", {}, "20,000 levels"),
        ("y ~ C(np.round(x * 1e5))", {}, "a factor may have up to 5,000"),
        ("y ~ a:b", {}, "columns or more, 3,996,001 of them for a:b"),
        ("y ~ C(id % 200):C(id // 100)", {}, "columns or more; the limit is 10,000"),
        ("y ~ bs(x, df=20000)", {}, "20,000 columns or more"),
        ("y ~ cr(x, 10 ** 9)", {}, "1,000,000,000 columns or more"),
        ("y ~ poly(x, 10 ** 6) + hashed(arm, 10 ** 9)", {}, "000 columns or more"),
        ("y ~ bs(x, df=200):bs(z, df=200)", {}, "40,00. columns or more"),
        ("y ~ x + (C(id % 200) | g)", {}, "200 effects; the limit is 50"),
        ("many ~ x", {"nonparallel": True}, "5,000 levels"),
    ],
)
def test_what_would_exhaust_the_machine_is_refused(formula, options, message):
    number = np.arange(20_000)
    data = simulated(0, n=20_000).assign(id=number, many=number % 5000, a=pd.Categorical(number % 2000))
    with pytest.raises(jo.DataError, match=message):
        jo.fit(formula, data.assign(b=pd.Categorical(number // 10)), **options)


def test_memory_is_worked_out_before_it_is_allocated(monkeypatch):
    data = simulated(0, n=20_000, groups=200)
    fit = jo.fit("z ~ x", data[:2000])
    monkeypatch.setattr("os.sysconf", lambda name: 4096, raising=False)  # a machine of 17 MB
    for job in (lambda: jo.fit("y ~ C(g, Sum)", data), fit.predict, lambda: fit.cov):
        with pytest.raises(jo.DataError, match="would take"):
            job()


def test_counts_that_would_exhaust_the_machine_are_refused():
    fit = jo.fit("y ~ x + z", simulated(0), nonparallel=True)
    for job in (
        lambda: jo.check_validity(fit, grid=10**9),
        lambda: jo.check_validity(fit, grid=10**6, map_axes=["x", "z"]),
        lambda: jo.check_validity(fit, draws=10**13),
        lambda: jo.simulate(fit, draws=10**11),
        lambda: jo.calibration(fit, bins=10**13),
    ):
        with pytest.raises(jo.DataError, match=r"above the limit|would take"):
            job()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": "17000000"}),
        ("0::/", {"memory.max": "17000000\n"}),
        ("3:cpu:/\n2:memory:/docker/unmounted", {"memory/memory.limit_in_bytes": "17000000"}),
    ],
)
def test_a_containers_limit_counts_as_the_machines(tmp_path, monkeypatch, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limit = devices.container_limit(tmp_path)
    assert limit == 17_000_000
    monkeypatch.setattr(devices, "container_limit", lambda: limit)
    with pytest.raises(jo.DataError, match="would take"):
        jo.fit("y ~ C(g + 0, Sum)", simulated(0, n=20_000, groups=200))


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_every_thread_at_its_next_chunk(monkeypatch):
    calls, add_chunk, main = [], resident._small_step, threading.main_thread()

    def watched(*given):
        if threading.current_thread() is not main:
            calls.append(None)
            if len(calls) == 3:
                signal.pthread_kill(main.ident, signal.SIGINT)
            time.sleep(0.05)
        return add_chunk(*given)

    monkeypatch.setattr(threads, "core_count", lambda: 2)
    monkeypatch.setattr(resident, "_small_step", watched)
    monkeypatch.setitem(tuning.BY_PLATFORM, jax.default_backend(), replace(tuning.CPU, batch_rows=1024))
    if hasattr(signal, "siginterrupt"):
        signal.siginterrupt(signal.SIGINT, False)  # as importing polars leaves it
    with pytest.raises(KeyboardInterrupt):
        jo.fit("y ~ x", simulated(0, n=1_000_000))
    assert len(calls) < 30  # a pass over even the starting sample has 61 chunks


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_a_sweep_that_would_take_days():
    timer = threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):  # A function's sweep can skip no point.
        jo.sweep(lambda point: point[:2], jo.Grid(*[np.arange(10)] * 16), progress=False)


def test_compiled_programs_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(compilation, "_MOST_TRACES", -1)
    compilation.trim()  # Those of earlier tests.
    monkeypatch.setattr(compilation, "_MOST_TRACES", 8)
    live = []
    for levels in range(9, 21):
        jo.fit("y ~ x", simulated(0, levels=levels)).predict()
        gc.collect()
        live.append(len(jax.devices()[0].client.live_executables()))
    assert max(live[6:]) <= max(live[:6]) < min(live) + 15


def test_a_dropped_fit_frees_its_rows_at_once(monkeypatch):
    held, pack = [], resident.Resident.of

    def watched(*given, **options):
        source = pack(*given, **options)
        held.extend(map(weakref.ref, (source, source.rounds[0].weights.base)))
        return source

    monkeypatch.setitem(tuning.BY_PLATFORM, jax.default_backend(), tuning.CPU)
    monkeypatch.setattr(resident.Resident, "of", watched)
    fit = jo.fit("y ~ x", simulated(0))
    source, numbers = held
    assert source() is not None
    del fit
    assert source() is None  # No cycle makes it wait for a collection.
    # XLA's worker lets go of its arguments just after it gives its result, and JAX then frees them in a collection.
    for _ in range(500):
        gc.collect(0)
        if numbers() is None:
            break
        time.sleep(0.01)
    assert numbers() is None
