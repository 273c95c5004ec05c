"""The sizes of a model that decide its memory and its speed."""

from dataclasses import dataclass

from snugfit.models.source import Model


@dataclass(frozen=True)
class Shape:
    """Counts of weights, not bytes. `table` is the input embedding, and `largest` the largest weight but for it."""

    layers: int
    width: int
    inner: int
    heads: int
    weights: int
    table: int
    table_width: int
    largest: int

    @classmethod
    def of(cls, model: Model) -> "Shape":
        config = model.config.get_text_config()
        table = model.get_input_embeddings().weight
        width = getattr(config, "hidden_size", table.shape[1])
        largest = max(weight.numel() for weight in model.parameters() if weight is not table)
        names = ("intermediate_size", "hidden_dim", "d_ff", "encoder_ffn_dim")
        return cls(
            layers=getattr(config, "num_hidden_layers", 1) * (2 if config.is_encoder_decoder else 1),
            width=width,
            inner=next((size for name in names if isinstance(size := getattr(config, name, None), int)), 4 * width),
            heads=getattr(config, "num_attention_heads", 1),
            weights=sum(weight.numel() for weight in model.parameters()),
            table=table.numel(),
            table_width=table.shape[1],
            largest=largest,
        )
