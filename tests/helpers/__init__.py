"""Model factories, reference implementations and the command runner that tests share."""
