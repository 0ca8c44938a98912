services:
  agent: {image: "sample:1", network_mode: none, runtime: runsc}
