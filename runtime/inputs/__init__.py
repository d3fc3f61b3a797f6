"""From a caller's text, chat or token ids to a `Request`."""
