env:
  OPENCODE_DISABLE_AUTOUPDATE: 1
  OPENCODE_DISABLE_LSP_DOWNLOAD: 1
  OPENCODE_DISABLE_MODELS_FETCH: 1
files:
  # Each start would install the library for plug-ins. No other package's registry changes.
  ~/.npmrc: |
    @opencode-ai:registry=file:///nonexistent/
noise:
  # Where rg is not installed.
  - https://github.com/BurntSushi/ripgrep/releases/download/*/*
