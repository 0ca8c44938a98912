env:
  # Skips the questions of the first run.
  MSWEA_CONFIGURED: true
  LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS: "True"
  # Prices come from the list that LiteLLM ships. A model that it cannot price would end the run.
  LITELLM_LOCAL_MODEL_COST_MAP: "True"
  MSWEA_COST_TRACKING: ignore_errors
