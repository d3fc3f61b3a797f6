"""Reading checkpoints as people have them: folders, hub ids, adapters and tokenizers."""
