"""Ctrl-C, or any other signal whose handler raises, leaves memory and the library whole."""

import gc
import signal

import pytest

from _numba_gelu_sum.core.process import uninterrupted

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX signals")


def test_nothing_is_written_once_a_call_has_raised(python):
    script = """
        import random, signal, time, numpy as np, torch
        from numba_gelu_sum import gelu_sum

        torch.set_num_threads(2)
        x, out = np.full((120, 10240), 8, "f4"), np.zeros(10240, "f4")
        gelu_sum(x, out=out)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        late, delays = 0, random.Random(0)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 2e-3))
                while True:
                    gelu_sum(x, out=out)
            except KeyboardInterrupt:
                out[:] = 0
                time.sleep(2e-3)
                late += out.any()
        print(late, gelu_sum(x)[0])
    """
    assert python(script) == "0 960.0"


def test_ctrl_c_at_every_import_of_a_first_call(python, device, tmp_path):
    script = f"""
        import signal, sys, torch
        from numba_gelu_sum import gelu_sum

        def interrupt(event, arguments):
            if event == "import" and arguments[0] not in seen:
                seen.add(arguments[0])
                signal.raise_signal(signal.SIGINT)

        x, seen, result = torch.full((2, 1), 8.0, device="{device}"), set(), []
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        for interrupted in range(100):
            try:
                result.append(gelu_sum(x))
                break
            except KeyboardInterrupt:
                pass
        print(result[0].item(), interrupted > 0, any(name.startswith("numba.") for name in seen))
    """
    assert python(script, NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path)) == "16.0 True True"


def test_signals_are_postponed_not_lost_and_their_handlers_restored():
    def note(number, frame):
        events.append(number)

    def refuse(number, frame):
        raise TimeoutError

    events, handlers = [], {signal.SIGUSR1: note, signal.SIGUSR2: refuse}
    originals = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with pytest.raises(TimeoutError), uninterrupted():
            with uninterrupted():
                signal.raise_signal(signal.SIGUSR1)
                signal.raise_signal(signal.SIGUSR2)
            events.append("finished")
        assert events == ["finished", signal.SIGUSR1]
        assert {number: signal.getsignal(number) for number in handlers} == handlers
    finally:
        for number, handler in originals.items():
            signal.signal(number, handler)


def test_a_first_call_leaves_the_systems_handlers_and_their_flags(python, tmp_path):
    script = f"""
        import ctypes, faulthandler, signal, torch
        from numba_gelu_sum import gelu_sum

        def restarts_system_calls():
            "A read that a signal interrupts goes on, and gets the byte that is sent after it."
            import os, threading, time
            reader, writer = os.pipe()
            main = threading.get_ident()

            def interrupt():
                time.sleep(0.1), signal.pthread_kill(main, signal.SIGUSR1)
                time.sleep(0.1), os.write(writer, b"x")

            threading.Thread(target=interrupt).start()
            return ctypes.CDLL(None).read(reader, ctypes.create_string_buffer(1), 1) == 1

        handled, dump = [], open("{tmp_path}/dump", "w+")
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: handled.append(number))
        signal.siginterrupt(signal.SIGUSR1, False)
        faulthandler.register(signal.SIGTERM, dump, chain=True)
        gelu_sum(torch.ones(2, 3))
        signal.raise_signal(signal.SIGTERM)
        dump.seek(0)
        print("most recent call" in dump.read(), restarts_system_calls(), len(handled))
    """
    assert python(script) == "True True 2"


@pytest.mark.parametrize("collecting", [True, False])
def test_the_garbage_collector_is_left_as_found(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(TimeoutError), uninterrupted(), uninterrupted():
            raise TimeoutError
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
