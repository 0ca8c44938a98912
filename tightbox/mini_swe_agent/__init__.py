"""mini-swe-agent's environment class, `tightbox.mini_swe_agent.TightboxEnvironment`."""

from tightbox.mini_swe_agent.environment import TightboxEnvironment as TightboxEnvironment
