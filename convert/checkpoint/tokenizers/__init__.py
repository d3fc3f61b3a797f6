"""A checkpoint's tokenizer: reading it as the model was trained with it, and bundling it."""
