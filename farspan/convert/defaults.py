"""What a conversion does unless it is told otherwise. Imports no torch."""

from farspan.config.model import ModelConfig
from farspan.config.reach import context_length

WIDEST_WINDOW = 4096
WINDOW_STEP = 64  # kernels take keys in tiles
LONGEST_PASSAGE = 24576  # tokens; the default text holds three of these in any usual tokenizer
SINK_TOKENS = 4  # they stand in for the fitted sinks while the layers are chosen
CHAT_STEPS = 48  # of distillation; a base model has no turn to keep to, and gets none


def budget(model: ModelConfig) -> int:
    """A third of the layers stay full."""
    return max(1, model.layers // 3)


def window(model: ModelConfig) -> int:
    """A tenth of the context. With a third of the layers full, that leaves 40% of the cache at the model's length.

    >>> window(ModelConfig(context_length=8192)), window(ModelConfig(context_length=131072))
    (768, 4096)
    """
    tenth = context_length(model) // 10
    return min(WIDEST_WINDOW, max(WINDOW_STEP, tenth - tenth % WINDOW_STEP))


def length(model: ModelConfig) -> int:
    """Of the passages. A sink's share of attention depends on how many keys the window hides, so they are long."""
    return min(LONGEST_PASSAGE, context_length(model))
