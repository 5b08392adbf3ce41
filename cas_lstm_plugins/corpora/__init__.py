"""Text that the package fetches or makes: downloads, the papers' protocols, grammars and generated tasks."""
