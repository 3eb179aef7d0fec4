"""How well selectors pick, measured on a model's own queries and keys. Y counts layers here."""
