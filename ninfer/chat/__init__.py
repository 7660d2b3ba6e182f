"""Messages to tokens, and tokens to a reply."""
