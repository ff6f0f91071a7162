# Shows what a pull request does to the manifests. It needs no torch and no secrets.
name: Review manifests

on: pull_request

permissions:
  contents: read

jobs:
  review:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # the diff reads the base branch, and the report dates the evidence
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install flagreg
        id: install
        # Editable, so that `check` and `report` read the bundled files from this checkout.
        run: pip install -e .
      - name: Annotate problems
        run: flagreg check --all --format github
      - name: Put the diff in the job summary
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: flagreg diff --base "origin/$GITHUB_BASE_REF" --format markdown >> "$GITHUB_STEP_SUMMARY"
      - name: Write the report
        run: flagreg report --all --output "$RUNNER_TEMP/report.html"
      - uses: actions/upload-artifact@v6
        with:
          name: flagreg-report
          path: ${{ runner.temp }}/report.html
