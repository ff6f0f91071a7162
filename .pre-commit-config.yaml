# For this repository, with flagreg installed. docs/review.md has the form for other repositories.
repos:
  - repo: local
    hooks:
      - id: flagreg-check
        name: flagreg check
        language: system
        entry: flagreg check --all
        pass_filenames: false
        always_run: true
