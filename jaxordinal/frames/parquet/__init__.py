"""Tables that are streamed from files."""
