"""Experience replay: a schema, storage, a writer, samplers and batch transforms."""
