"""Keeps a checkpoint's settings from being ignored in silence."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

# transformers reads these in the config of any model.
_COMMON_FIXED = dict.fromkeys(["per_layer_config", "quantization_config", "transformers_weights"])
# Records, and what matters only to training or to the form of transformers' outputs. The caller picks dtypes.
_COMMON_INERT = """
    architectures attention_dropout chunk_size_feed_forward dtype id2label initializer_range label2id
    max_position_embeddings model_type output_attentions output_hidden_states pad_token_id problem_type
    processor_class return_dict tie_word_embeddings torch_dtype transformers_version use_cache
""".split()


def check(where: str, settings: Mapping[str, Any], fixed: Mapping[str, Any], inert: Collection[str]) -> None:
    """Refuses settings that the model cannot follow, and warns of those that a later transformers has added.

    Args:
        where: names the settings in messages.
        settings: those that the model does not read. `None` and `[]` mean unset.
        fixed: the one value that the model has, for each setting that would change the result.
        inert: the settings that leave the result as it is.
    """
    fixed, unknown = {**_COMMON_FIXED, **fixed}, []
    for name, value in settings.items():
        if value in (None, []):
            continue
        if name in fixed:
            if value != fixed[name]:
                raise ValueError(
                    f"{where} sets {name} to {value!r}, but jpulse supports only {fixed[name]!r}"
                )
        elif not (name in inert or name in _COMMON_INERT or name.startswith("_")):
            unknown.append(name)
    if unknown:
        warnings.warn(
            f"{where} sets {', '.join(unknown)}, which jpulse does not know and ignores", stacklevel=2
        )
