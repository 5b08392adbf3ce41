"""From a user's file to tokens, and back. Nothing here imports torch."""
