"""What a run asks of its pretrained model: to be the same one, and to fit what is trained."""

from farspan.config.model import ModelConfig
from farspan.config.pretrained import locate, settings_of
from farspan.config.schema import Config
from farspan.errors import require
from farspan.model import identity
from farspan.parallel import ranks


def digest_of(model: str | None) -> str | None:
    """Of a model's weights and settings, wherever it lies. Every rank must call it, and reads a share."""
    if not model:
        return None
    layout = ranks.layout(1)
    with ranks.together():
        own = identity.checksums(locate(model), layout.rank, layout.world)
    return identity.digest(checksum for part in ranks.gather(own) for checksum in part)


def check_lora(stage: Config) -> None:
    """LoRA changes only matrices that have been trained, so any new weight would stay as it was made."""
    model = stage.model
    if not stage.train.lora.rank:
        return
    require(model.pretrained, "train.lora needs model.pretrained, whose weights it adapts")
    original = ModelConfig.of(settings_of(str(model.pretrained)))
    for key, value in model.shape.items():
        require(
            value == original.shape[key],
            f"model.{key}={value} adds weights that train.lora would leave frozen; train every weight, or do without",
        )
