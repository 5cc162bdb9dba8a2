"""PEFT adapters, such as LoRA. transformers applies one that lies in a model's folder; layerswarm refuses the model."""

ADAPTER_FILE = "adapter_config.json"


def explain_adapter(location: str) -> str:
    return (
        f"{location} holds a PEFT adapter ({ADAPTER_FILE}), which layerswarm cannot apply. Merge it into its base "
        "model with PEFT's merge_and_unload(), and save that and the tokenizer in a new folder. "
        "For the base model alone, use a copy without the adapter's files."
    )
