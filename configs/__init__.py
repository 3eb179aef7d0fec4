"""One short ml_collections file for each study."""
