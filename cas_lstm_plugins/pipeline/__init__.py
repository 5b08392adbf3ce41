"""The work behind each command. Modules that need fairseq are imported after `register()`, so refusals come fast."""
