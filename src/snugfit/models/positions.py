"""The most tokens that a model can read, from its config."""

from typing import Any

# These count positions from just after the padding id.
_AFTER_PADDING = {
    *("camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm", "mpnet"),
    *("prophetnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}
_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def limit(config: Any, of_target: bool = False) -> int | None:
    """None if there is none, which XLNet writes as -1. An encoder-decoder may have another for its target."""
    side = "decoder" if of_target else "encoder"
    if config.is_encoder_decoder and side in config.sub_configs:
        config = getattr(config, side)
    if "text_config" in config.sub_configs:
        config = config.text_config
    sizes = [getattr(config, name, None) for name in (f"max_{side}_position_embeddings", *_NAMES)]
    size = next((size for size in sizes if isinstance(size, int) and size > 0), None)
    if size is None or config.model_type not in _AFTER_PADDING:
        return size
    if getattr(config, "position_embedding_type", None) == "rotary":
        return size
    # ProphetNet's decoder also embeds the position after each token's.
    return size - config.pad_token_id - 1 - (config.model_type == "prophetnet")
