"""On a node's PYTHONPATH, this makes its processes misbehave or take themselves for Macs."""

import gc
import json
import os
import sys

gc.set_threshold(100_000)  # imports are most of these short lives
hooks = json.loads(os.environ.get("TEST_HOOKS", "{}"))
is_model_process = "models.host" in " ".join(sys.orig_argv)
for name in ("torch", "transformers", "sklearn"):  # no process of a node may need them
    sys.modules[name] = None

if "mac" in hooks:
    from tests.support import coreml_double

    coreml_double.install(setattr, **hooks["mac"], with_coremltools="celery" not in sys.orig_argv)
if "shapes" in hooks and "celery" not in sys.orig_argv:
    coreml_double.spare(setattr, hooks["shapes"])
if "tokens" in hooks and is_model_process:
    from tests.support import faults

    faults.break_model(**hooks["tokens"])
if is_model_process:
    from models import host

    host._WARM_UP_SECONDS = 0
if "endless_timing" in hooks and "celery" not in sys.orig_argv:
    from tests.support import faults

    faults.time_for_ever(hooks["endless_timing"])
if "watcher" in hooks and not is_model_process:
    from tests.support import faults

    faults.break_watcher(hooks["watcher"])
if "poison" in hooks and not is_model_process:
    from tests.support import faults

    faults.break_worker(hooks["poison"])
if "audit" in hooks:

    def audit(event, arguments):
        if event in ("os.fork", "os.posix_spawn", "subprocess.Popen", "socket.gethostbyaddr"):
            print(f"audit: {event.split('.')[1]} {arguments!s:.200}", file=sys.stderr, flush=True)

    sys.addaudithook(audit)
