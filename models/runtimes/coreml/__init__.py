"""Core ML: the published Decide packages, and packages that we build."""

from config.names import DECIDE
from models.runtimes.base import Request, Runtime
from models.sources import local_folder


def load_coreml(request: Request) -> Runtime:
    from models.runtimes.coreml import built, published

    folder = local_folder(request.source)
    if request.family == "classifier":
        # The published packages are fp16, so asking for fp32 asks for a build.
        wanted = request.coreml_packages == "published" and request.precision != "fp32"
        if request.source == DECIDE and wanted:
            return published.PublishedRuntime(request, published.download(request.cache_dir))
        if folder and published.discover(path.name for path in folder.iterdir()):
            return published.PublishedRuntime(request, folder)
    return built.BuiltRuntime(request)
