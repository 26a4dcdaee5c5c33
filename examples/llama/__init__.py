"""A Llama-family model for `examples.finetune`: its config, its files, its loss and its step."""
