env:
  GEMINI_CLI_TRUST_WORKSPACE: true
files:
  # Not in /etc, where it ignores what root does not own. Without subordinate ids, the user owns all.
  ~/.gemini/settings.json:
    general: {enableAutoUpdate: false, enableAutoUpdateNotification: false}
    privacy: {usageStatisticsEnabled: false}
    security: {auth: {selectedType: gemini-api-key}}
    # Pages are then fetched from the sandbox, under its rules, and not by Google.
    experimental: {directWebFetch: true}
  ~/.gemini/policies/no-hosted-tools.toml: |
    [[rule]]
    toolName = "google_web_search"
    decision = "deny"
    priority = 999
merged: [~/.gemini/settings.json]
