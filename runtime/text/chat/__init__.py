"""Chat messages to token ids, as transformers' `apply_chat_template` gives them."""
