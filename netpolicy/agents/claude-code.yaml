user: agent
env:
  # Telemetry, error reports, surveys, feature flags and updates.
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: 1
  DISABLE_AUTOUPDATER: 1
  # Without this, root may not use --dangerously-skip-permissions.
  IS_SANDBOX: 1
files:
  ~/.claude.json:
    hasCompletedOnboarding: true
    projects: {/workspace: {hasTrustDialogAccepted: true}}
    # Otherwise it asks whether to use the key, and showing it is a leak.
    customApiKeyResponses: {approved: ["${ANTHROPIC_API_KEY:20}"]}
  ~/.claude/settings.json:
    permissions: {deny: [WebSearch]}
    sandbox: {enabled: false}
    skipDangerousModePermissionPrompt: true
    # WebFetch would first ask Anthropic about each host.
    skipWebFetchPreflight: true
# Its installer makes this file, with none of those answers.
merged: [~/.claude.json]
noise:
  - https://api.anthropic.com/api/claude_code/policy_limits
  - https://api.anthropic.com/api/claude_code/settings
