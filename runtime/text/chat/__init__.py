"""Chat messages to text, as transformers' `apply_chat_template` renders them."""
