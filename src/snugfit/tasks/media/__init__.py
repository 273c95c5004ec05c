"""Tasks whose models read images or audio: labels for either, speech recognition, and chat with images."""
