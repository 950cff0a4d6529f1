"""On a node's PYTHONPATH, this makes its processes misbehave or take themselves for Macs."""

import json
import os
import sys

hooks = json.loads(os.environ.get("TEST_HOOKS", "{}"))
is_model_process = "models.host" in " ".join(sys.orig_argv)
sys.modules["torch"] = None  # no process of a node may need it

if "mac" in hooks:
    from tests.support import coreml_double

    coreml_double.install(setattr, **hooks["mac"], with_coremltools="celery" not in sys.orig_argv)
if "tokens" in hooks and is_model_process:
    from tests.support import faults

    faults.break_model(**hooks["tokens"])
if "watcher" in hooks and not is_model_process:
    from tests.support import faults

    faults.break_watcher(hooks["watcher"])
if "poison" in hooks and not is_model_process:
    from tests.support import faults

    faults.break_worker(hooks["poison"])
