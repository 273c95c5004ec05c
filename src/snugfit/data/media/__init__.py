"""Images and audio. A file's location is its path, or a data URI that holds it."""
