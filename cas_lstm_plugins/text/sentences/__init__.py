"""From a document to sentences as a model knows them, and back."""
