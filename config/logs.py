"""One log stream for our events and the libraries': readable on a terminal, JSON elsewhere."""

import logging
import logging.handlers

import structlog


def configure_logging(level: str | int, file: str | None = None) -> None:
    handler: logging.StreamHandler = (  # type: ignore[type-arg]
        logging.handlers.WatchedFileHandler(file) if file else logging.StreamHandler()
    )
    stamps: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso"),
        # Plain tracebacks: richer ones print local variables, which hold users' text.
        structlog.processors.format_exc_info,
    ]
    renderer = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        if handler.stream.isatty()
        else structlog.processors.JSONRenderer()
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler.setFormatter(formatter(processor=renderer, foreign_pre_chain=stamps))
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, *stamps, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    logging.basicConfig(
        handlers=[handler], level=level.upper() if isinstance(level, str) else level, force=True
    )
    logging.captureWarnings(True)
    # Celery's tracer logs arguments and results, and the HTTP clients log signed URLs.
    logging.getLogger("celery.app.trace").setLevel(logging.CRITICAL + 1)
    for name in (
        "celery",
        "kombu",
        "redis",
        "httpx",
        "httpx2",
        "httpcore",
        "httpcore2",
        "filelock",
    ):
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.getLogger().level))
