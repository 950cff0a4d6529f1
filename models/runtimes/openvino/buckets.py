"""The shapes in which a dynamic model is called."""

from collections.abc import Sequence

from models.checkpoint import Checkpoint
from models.rows import Bucket

# Rows share lanes, so a few shapes stay full. Each new shape costs kernels, in time and memory.
# In bf16, a slot costs about 6% more in a lane whose length is not a multiple of 16.
LENGTHS = (*range(32, 256, 16), 256, 288, 320, 352, 384, 448, 512)
# For the full batches in fp32, whose empty slots cost more than new shapes do.
FINE_LENGTHS = (*range(32, 256, 8), *range(256, 384, 16), *range(384, 513, 32))
_LONG_LENGTHS = (640, 768, 1024, 1280, 1536, 2048, 3072, 4096, 6144, 8192)


def buckets_for(checkpoint: Checkpoint, is_fp32: bool) -> tuple[Bucket, ...]:
    """For each of LENGTHS a full batch and a single lane, and some sizes between.

    A narrow model needs large batches, or calls cost as much as their arithmetic. A wide one
    reaches the cores' matrix rate sooner, and small jobs wait for its batches.
    """
    longest, width = checkpoint.length, checkpoint.backbone_config["hidden_size"]
    is_deberta = checkpoint.architecture.score_terms > 1  # its attention takes more of the cache
    narrow = (1536 if is_deberta else 3072) if is_fp32 else 8192
    tokens = narrow if width < 256 else 1024 if width < 768 else 640

    def full(length: int) -> int:
        return min(round(tokens / length), checkpoint.architecture.most_scores // length**2) or 1

    lengths = {min(length, longest) for length in (*LENGTHS, *_LONG_LENGTHS)}
    shapes = {(length, lanes) for length in lengths for lanes in (1, full(length))}
    if width >= 256:
        shapes |= {(length, -(-full(length) // 2)) for length in lengths}
    if is_fp32:
        shapes |= {(length, full(length)) for length in FINE_LENGTHS if length <= longest}
    between = (size for size in (256, 512, 1024, 2048, 4096) if size < tokens)
    shapes |= {(length, size // length) for size in between for length in lengths & {64, 128, 256}}
    return tuple(Bucket(length, lanes, markers=length) for length, lanes in sorted(shapes))


def estimate(checkpoint: Checkpoint, buckets: Sequence[Bucket]) -> dict[Bucket, float]:
    """What a full call of each costs, in slots, by the curve that timings of real models follow."""
    width = checkpoint.backbone_config["hidden_size"]
    call = 32 + (2048 / width) ** 2
    doubling = 3 * width / checkpoint.architecture.score_terms  # attention equals the rest here
    return {bucket: call + bucket.slots * (1 + bucket.length / doubling) for bucket in buckets}
