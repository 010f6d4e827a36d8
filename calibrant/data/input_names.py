"""What exporters call the inputs of a model of text."""

TOKEN_IDS = ("input_ids", "input_word_ids", "token_ids", "tokens")
MASKS = ("attention_mask", "input_mask", "attn_mask")
TOKEN_TYPES = ("token_type_ids", "segment_ids", "input_type_ids")
POSITIONS = ("position_ids",)
CACHE_SWITCH = "use_cache_branch"
