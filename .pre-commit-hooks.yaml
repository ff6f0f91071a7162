- id: flagreg-check
  name: flagreg check
  description: Validates every flagreg manifest in the repository, and the vendored files.
  language: python
  # One file's edit can break the manifests that extend it, so all of them are checked.
  entry: flagreg check --all
  pass_filenames: false
  # pre-commit does not count a deleted file as a match, and deleting a parent breaks a manifest.
  always_run: true
