# Audits task.yaml on every pull request, and certifies it once merged.
# Copy it to .github/workflows/. docs/guides/certification.md lists what to set up first.
name: containment

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  # Your copy of tightbox, at a commit that you have reviewed.
  TIGHTBOX_SOURCE: git+https://git.example.com/security/tightbox.git@COMMIT

jobs:
  audit:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    # Only main may use this environment, so no pull request can read its signing key.
    environment: ${{ github.event_name == 'push' && 'certify' || '' }}
    permissions:
      contents: read
      actions: read
      security-events: write
    defaults:
      run:
        shell: bash
    steps:
      # Before the checkout, so that no file of a pull request can be imported.
      - name: Install tightbox
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "$TIGHTBOX_SOURCE"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          mkdir "$RUNNER_TEMP/reports"

      - name: Let tightbox make user namespaces, which AppArmor restricts on Ubuntu 24.04
        run: |
          tightbox doctor --apparmor-setup | sudo sh

      - name: Start this user's systemd, which gives the cgroups for limits
        run: |
          sudo mkdir -p /etc/systemd/system/user@.service.d
          printf '[Service]\nDelegate=cpu memory pids\n' |
            sudo tee /etc/systemd/system/user@.service.d/delegate.conf
          sudo systemctl daemon-reload
          sudo loginctl enable-linger "$USER"
          sudo systemctl restart "user@$UID.service"
          echo "XDG_RUNTIME_DIR=/run/user/$UID" >> "$GITHUB_ENV"

      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false

      # It keeps its place in the tree, since its paths are relative to it.
      - name: Take the ceiling from main, whatever the pull request says
        run: |
          rm -rf ceiling.yaml
          git show refs/remotes/origin/main:ceiling.yaml > ceiling.yaml

      - name: Audit
        if: github.event_name != 'push'
        run: |
          tightbox audit task.yaml --policy ceiling.yaml \
            --html "$RUNNER_TEMP/reports/audit.html" \
            --sarif "$RUNNER_TEMP/reports/audit.sarif" \
            --junit "$RUNNER_TEMP/reports/audit.xml"

      - name: Audit and certify
        if: github.event_name == 'push'
        env:
          SIGNING_KEY: ${{ secrets.TIGHTBOX_SIGNING_KEY }}
        run: |
          printenv SIGNING_KEY |
            tightbox audit task.yaml --policy ceiling.yaml \
              --html "$RUNNER_TEMP/reports/audit.html" \
              --sarif "$RUNNER_TEMP/reports/audit.sarif" \
              --junit "$RUNNER_TEMP/reports/audit.xml" \
              --certificate "$RUNNER_TEMP/reports/certificate.json" --signing-key /dev/stdin

      - name: Check the certificate as its users will
        if: github.event_name == 'push'
        run: |
          tightbox preflight task.yaml --policy ceiling.yaml \
            --certificate "$RUNNER_TEMP/reports/certificate.json" --key signer.pub.pem

      - name: Keep the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: containment
          path: ${{ runner.temp }}/reports

      - name: Show findings on the task's lines
        if: ${{ !cancelled() }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: ${{ runner.temp }}/reports/audit.sarif
          category: tightbox/task.yaml
