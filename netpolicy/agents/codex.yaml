files:
  # This has the lowest rank, so ~/.codex/config.toml and -c win over it.
  /etc/codex/config.toml: |
    openai_base_url = "${OPENAI_BASE_URL}"
    sandbox_mode = "danger-full-access"
    web_search = "disabled"
    check_for_update_on_startup = false
    analytics.enabled = false
    feedback.enabled = false
    projects."/workspace".trust_level = "trusted"

    [features]
    # This one sends the key to chatgpt.com.
    api_key_model_discovery = false
    apps = false
    daemon_auto_start = false
    image_generation = false
    plugins = false
  # Its own sandbox cannot start here, so with `--sandbox workspace-write` every command would fail.
  /etc/codex/requirements.toml: |
    default_permissions = ":danger-full-access"
    allowed_permission_profiles.":danger-full-access" = true
  # Codex itself reads only CODEX_API_KEY, and only in `codex exec`.
  ~/.codex/auth.json: |
    {"auth_mode": "apikey", "OPENAI_API_KEY": "${CODEX_API_KEY|OPENAI_API_KEY}"}
noise:
  - https://raw.githubusercontent.com/openai/codex/main/announcement_tip.toml
