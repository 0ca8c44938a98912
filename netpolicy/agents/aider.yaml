env:
  AIDER_ANALYTICS: false
  AIDER_CHECK_UPDATE: false
  AIDER_SHOW_RELEASE_NOTES: false
  AIDER_GITIGNORE: false
  AIDER_CHAT_HISTORY_FILE: /tmp/aider.chat.history.md
  AIDER_INPUT_HISTORY_FILE: /tmp/aider.input.history
  # With --yes-always, a URL in the prompt would make it install a browser.
  AIDER_DISABLE_PLAYWRIGHT: true
  LITELLM_LOCAL_MODEL_COST_MAP: "True"
files:
  # While this is fresh and not empty, prices come from the list that LiteLLM ships.
  ~/.aider/caches/model_prices_and_context_window.json: {none: {}}
  ~/.config/git/ignore: |
    .aider.tags.cache.*
# No setting moves its cache out of the repository.
scratch: [".aider.tags.cache.*"]
