"""Imports the HTTP engine in the background. That takes longer than many trials last."""

import functools
import gc
import importlib
import threading
from concurrent.futures import Future
from types import ModuleType


@functools.cache
def load_engine() -> Future[ModuleType]:
    loaded: Future[ModuleType] = Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        # Importing makes many objects and little garbage.
        gc.disable()
        try:
            importlib.import_module("tightbox.proxy.http.mitmproxy_stubs").leave_out()
            for name in ("dns", "accept", "ca"):
                importlib.import_module(f"tightbox.proxy.{name}")
            loaded.set_result(importlib.import_module("tightbox.proxy.http.driver"))
        except Exception as error:
            loaded.set_exception(error)
        finally:
            gc.enable()

    threading.Thread(target=load, daemon=True).start()
    return loaded
