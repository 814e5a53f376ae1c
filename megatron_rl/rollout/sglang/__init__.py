"""All that knows SGLang: the client, the server pool, the launcher, the served teacher and the weight sender."""
