"""The passes that every GPU runs. `simt.pipeline` has their order."""
