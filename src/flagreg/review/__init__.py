"""Reviewing manifests: `diff`, `report`, `import` and `export`. None of it needs torch."""
