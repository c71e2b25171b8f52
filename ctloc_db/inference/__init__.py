"""Models, atlases and the inference pipeline. This package needs no database."""
