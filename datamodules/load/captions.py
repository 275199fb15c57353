"""A ready `prompt_transform`."""

from datamodules.errors import require
from datamodules.load.transforms import TransformContext


class CaptionAugmenter:
    """Adds words to a caption and, in training, shuffles and drops its comma-separated tags.

    Args:
        prefix: Goes before the caption as it is, so end it with a space or a comma and a space.
        suffix: Goes after it.
        shuffle_tags: Whether the tags come in a new order each time.
        keep_tags: So many tags at the start are neither moved nor dropped.
        tag_dropout: The probability that each other tag is left out.
    """

    def __init__(
        self,
        prefix: str = "",
        suffix: str = "",
        shuffle_tags: bool = False,
        keep_tags: int = 0,
        tag_dropout: float = 0.0,
    ) -> None:
        require(isinstance(keep_tags, int) and keep_tags >= 0, "keep_tags", keep_tags, "0 or more")
        require(0 <= tag_dropout <= 1, "tag_dropout", tag_dropout, "a probability, from 0 to 1")
        self.prefix, self.suffix = prefix, suffix
        self.shuffle_tags, self.keep_tags, self.tag_dropout = shuffle_tags, keep_tags, tag_dropout

    def __call__(self, prompt: str, context: TransformContext) -> str:
        if context.training and (self.shuffle_tags or self.tag_dropout):
            tags = list(filter(None, map(str.strip, prompt.split(","))))
            kept, others = tags[: self.keep_tags], tags[self.keep_tags :]
            others = [tag for tag in others if context.rng.random() >= self.tag_dropout]
            if self.shuffle_tags:
                others.sort(key=lambda _: context.rng.random())
            prompt = ", ".join(kept + others)
        return self.prefix + prompt + self.suffix
