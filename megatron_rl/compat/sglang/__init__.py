"""What runs in SGLang's own environment. Nothing here needs a package that SGLang lacks."""
