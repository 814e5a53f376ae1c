"""Weight updates that carry only the changed elements: their encoding, and the plugin that applies them in SGLang."""
